"""When an op may take its shortcut without torch's dispatcher, which takes longer than a small kernel."""

from collections.abc import Collection, Sequence
from functools import reduce
from operator import itemgetter, or_
from types import NoneType
from typing import Any

import torch
from torch import _C, Tensor
from torch.autograd import forward_ad, profiler

from hpex_hidet._ops.autograd import tracks_gradient
from hpex_hidet._ops.shortcuts import Shortcut

_PLAIN_TYPES = frozenset({Tensor, torch.nn.Parameter, NoneType, bool, int, float, str, torch.dtype})
# No op has a kernel for autocast, as their callers choose the dtypes.
_PLAIN_KEYS = "CPU", "CUDA", "AutogradCPU", "AutocastCPU", "AutocastCUDA", "ADInplaceOrView", "BackendSelect"
_PLAIN_BITS = reduce(or_, (_C.DispatchKeySet(getattr(_C.DispatchKey, key)).raw_repr() for key in _PLAIN_KEYS))

_has_function_mode, _count_dispatch_modes = _C._is_torch_function_mode_enabled, _C._len_torch_dispatch_stack
_is_thread_profiled = _C._autograd._profiler_enabled


def is_watched() -> bool:
    """Whether something wants to see calls, of the kinds that a `Guard` does not notice."""
    return (
        _has_function_mode()
        or _count_dispatch_modes() > 0  # graph tapes and fake tensors too
        or profiler._is_profiler_enabled
        or _is_thread_profiled()
        or forward_ad._current_level >= 0
    )


def is_direct(arguments: Sequence[object]) -> bool:
    """Whether the dispatcher would only hand these arguments to the op's implementation.

    Functorch, export and `jit.trace` turn on a key for the thread. Negated views and wrappers have one of their own.
    """
    if not _PLAIN_TYPES.issuperset(map(type, arguments)) or tracks_gradient(*arguments):
        return False
    bits = _C._dispatch_tls_local_include_set().raw_repr()
    for argument in arguments:
        if isinstance(argument, Tensor):
            bits |= _C._dispatch_keys(argument).raw_repr()
    return not bits & ~_PLAIN_BITS


class Guard:
    """Accepts arguments whose tensors are like these, so that `is_direct` and the shortcut's key would be the same.

    Torch's own guard compares their types, dtypes, devices, shapes, strides and `requires_grad`, and their dispatch
    keys together with the thread's, but for those of Python's modes. It takes a tenth of the time that Python would.
    """

    def __init__(self, arguments: Sequence[Any], jagged: Collection[int], shortcut: Shortcut) -> None:
        self.shortcut = shortcut
        positions = [position for position, argument in enumerate(arguments) if isinstance(argument, Tensor)]
        self._pick = itemgetter(*positions) if len(positions) > 1 else itemgetter(slice(1))
        tensors = self._pick(arguments)
        sizes: list[Any] = [[None] if position in jagged else [*arguments[position].shape] for position in positions]
        strides: list[Any] = [[*tensor.stride()] for tensor in tensors]
        self._check = _C._dynamo.guards.TensorGuards(
            *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
        ).check
        self._skews = [tensor.data_ptr() % 16 for tensor in tensors]

    @staticmethod
    def can_accept(arguments: Sequence[Any]) -> bool:
        """Torch's guard refuses a tensor that comes twice."""
        identities = [id(argument) for argument in arguments if isinstance(argument, Tensor)]
        return len({*identities}) == len(identities)

    def accepts(self, arguments: Sequence[Any]) -> bool:
        tensors = self._pick(arguments)
        return self._check(*tensors) and [tensor.data_ptr() % 16 for tensor in tensors] == self._skews
