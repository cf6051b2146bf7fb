"""When an op may take its shortcut without torch's dispatcher, which takes longer than a small kernel."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from operator import itemgetter, or_
from types import NoneType
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad, profiler

from hpex_hidet._ops._core.autograd import tracks_gradient
from hpex_hidet._ops._core.memory import is_whole
from hpex_hidet._ops._core.shortcuts import DECLINED, Shortcut, Shortcuts
from hpex_hidet._runtime import plans, sides

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, NoneType, bool, int, float, str, torch.dtype})
# No op has a kernel for autocast, as their callers choose the dtypes.
_PLAIN_KEYS = "CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
_PLAIN_BITS = reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))
_AUTOGRAD_BIT = _C.DispatchKeySet(_C.DispatchKey.AutogradFunctionality).raw_repr()

_has_function_mode, _count_dispatch_modes = _C._is_torch_function_mode_enabled, _C._len_torch_dispatch_stack
_is_thread_profiled, _is_grad_enabled = _C._autograd._profiler_enabled, torch.is_grad_enabled
_get_threads, _is_deterministic = torch.get_num_threads, _C._get_deterministic_algorithms
_MOST_GUARDS = 4
_NOWHERE = -16  # in place of an empty tensor's null, which freed storage has too


def is_watched() -> bool:
    """Whether something wants to see calls, of the kinds that a `Guard` does not notice."""
    return (
        _has_function_mode()
        or _count_dispatch_modes() > 0  # graph tapes and fake tensors too
        or profiler._is_profiler_enabled
        or _is_thread_profiled()
        or forward_ad._current_level >= 0
    )


def are_ops_watched() -> bool:
    """Whether anything would see, or change, an op that is called below autograd with `__torch_function__` off."""
    if _count_dispatch_modes() or profiler._is_profiler_enabled or _is_thread_profiled():
        return True
    return bool(_C._dispatch_tls_local_include_set().raw_repr() & ~_PLAIN_BITS)


def is_direct(arguments: Sequence[object], has_gradient: bool) -> bool:
    """Whether the dispatcher would only hand these arguments to the implementation, or with a gradient to the Function.

    Functorch, export and `jit.trace` turn on a key for the thread. Negated views and wrappers have one of their own.
    """
    if not _PLAIN_TYPES.issuperset(map(type, arguments)):
        return False
    bits = _C._dispatch_tls_local_include_set().raw_repr()
    for argument in arguments:
        if isinstance(argument, Tensor):
            bits |= _C._dispatch_keys(argument).raw_repr()
    if has_gradient and not bits & _AUTOGRAD_BIT & ~_C._dispatch_tls_local_exclude_set().raw_repr():
        return False
    return not bits & ~_PLAIN_BITS


class Guard:
    """Accepts arguments whose tensors are like these, so that `is_direct` and the shortcut's key would be the same.

    Torch's own guard compares their types, dtypes, devices, shapes, strides and `requires_grad`, and their dispatch
    keys together with the thread's, but for those of Python's modes. It takes a tenth of the time that Python would.

    `free_axes` has, by an argument's position, an axis that may have any length. It counts from the end. Of such a
    tensor's strides only the last is compared.
    """

    def __init__(self, arguments: Sequence[Any], free_axes: Mapping[int, int], shortcut: Shortcut) -> None:
        self.shortcut = shortcut
        positions = [position for position, argument in enumerate(arguments) if isinstance(argument, Tensor)]
        self._pick = itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(1))
        tensors = self._pick(arguments)
        sizes: list[Any] = [[*tensor.shape] for tensor in tensors]
        strides: list[Any] = [[*tensor.stride()] for tensor in tensors]
        for position, shape, steps in zip(positions, sizes, strides, strict=True):
            if position in free_axes and len(shape) >= -free_axes[position]:
                shape[free_axes[position]], steps[:-1] = None, [None] * (len(steps) - 1)
        self._check = _C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check
        self._addresses = [tensor.data_ptr() or _NOWHERE for tensor in tensors]
        """Where each tensor was last found whole. Freeing or cutting a storage moves it."""

    @staticmethod
    def can_accept(arguments: Sequence[Any]) -> bool:
        """Torch's guard refuses a tensor that comes twice."""
        identities = [id(argument) for argument in arguments if isinstance(argument, Tensor)]
        return len({*identities}) == len(identities)

    def accepts(self, arguments: Sequence[Any]) -> bool:
        tensors = self._pick(arguments)
        if not self._check(*tensors):
            return False
        if (addresses := [tensor.data_ptr() for tensor in tensors]) != self._addresses:
            for tensor, address, last in zip(tensors, addresses, self._addresses):  # noqa: B905  a keyword takes time
                if address != last and ((address - last) % 16 or not is_whole(tensor)):
                    return False
            self._addresses = [address or _NOWHERE for address in addresses] if 0 in addresses else addresses
        return True


class Bypass:
    """One op's way past the dispatcher, for calls that nothing watches."""

    def __init__(self, shortcuts: Shortcuts) -> None:
        self._shortcuts = shortcuts
        self.with_gradient: Callable[..., Shortcut] | None = None
        """From a call that needs a gradient, to what takes it."""

    def take(self, arguments: tuple[Any, ...]) -> Any:
        """The call's results, or `DECLINED`."""
        shortcuts = self._shortcuts
        if not (shortcuts.has_had_any or self.with_gradient):
            return DECLINED
        try:
            # With a guard, this tells as much as a shortcut's key does. The first shape only keeps the guards few.
            modes = _get_threads(), _is_deterministic(), _is_grad_enabled(), sides.are_apart and arguments[0].device
            outline = self, modes, arguments[0].shape, arguments[shortcuts.settings], *map(type, arguments)
            guards = plans.shortcuts.get(outline, ())
        except (AttributeError, RuntimeError, TypeError):  # not a dense tensor, or a symbolic size
            return DECLINED
        for guard in guards:
            if guard.accepts(arguments) and (result := guard.shortcut(*arguments)) is not DECLINED:
                return result
        if not (shortcut := self._destination(arguments)):
            return DECLINED
        if (result := shortcut(*arguments)) is not DECLINED and Guard.can_accept(arguments):
            plans.keep(outline, (Guard(arguments, shortcuts.free_axes, shortcut), *guards)[:_MOST_GUARDS])
        return result

    def _destination(self, arguments: tuple[Any, ...]) -> Shortcut | None:
        """Where the dispatcher would send the call, if that is known and all that it would do."""
        if not is_direct(arguments, has_gradient := tracks_gradient(*arguments)):
            return None
        if has_gradient:
            return self.with_gradient(*arguments) if self.with_gradient else None
        return self._shortcuts.find(arguments)
