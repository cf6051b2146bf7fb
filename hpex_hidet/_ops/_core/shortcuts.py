"""Repeating a call without its checks and its planning, which take longer than a small kernel."""

import math
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops._core import memory, staggering
from hpex_hidet._ops._core.arguments import Written
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.plans import Launch

Shortcut = Callable[..., Any]
"""Takes an op's arguments and gives its results. It serves each call with the key of the one that it was made from."""
DECLINED = object()
"""What a shortcut gives, having done nothing, for lengths that it cannot serve. The call then takes the long way."""
Extent = tuple[Mapping[str, Any], int]
"""A launch's scalars by name, and the elements of its scratch."""

_get_threads, _is_deterministic = torch.get_num_threads, torch._C._get_deterministic_algorithms


class Repeat(NamedTuple):
    """Says that a launch is all that the op does. It can be made again if it takes only the op's own tensors, its
    outputs, and `scratch`."""

    launch: Launch
    scratch: Tensor | None = None
    recheck: Callable[..., None] | None = None
    """It takes a later call's arguments, and checks the values that `run` did."""
    zeroed: Tensor | None = None
    """The output that `run` filled with zeros for the launch."""
    regrow: Callable[..., Extent | None] | None = None
    """For an op with growing tensors. It takes a later call's arguments, and checks their lengths and outer strides.
    It gives None unless the same plan serves them."""
    mend: Callable[..., None] | None = None
    """It takes a later call's result and arguments, and does what `run` did after the launch."""


class FixedLaunch(NamedTuple):
    """All that an op does for arguments of one geometry, as data from which native code can do it."""

    address: int
    """Of a CPU program's `launch(threads, packed)`."""
    packed: bytes
    """With null pointers."""
    tensors: Sequence[Tensor | None]
    """What each pointer is to: an argument, a result or the scratch."""
    results: Sequence[Tensor]
    scratch: Tensor | None = None
    zeroed: Tensor | None = None
    may_decline: bool = False
    """The function returns whether it did the work."""


class Shortcuts:
    """One op's. Their key is the tensors' geometry, the other arguments, the threads and deterministic mode.

    `jagged` names vectors that may have any length, and perhaps a last argument that is such a length. The op's own
    shortcut must read and check them, and gets only dense ones. `growing` has, by a tensor's name, an axis that may
    have any length, counted from the end. Its outer strides may change too, and the outputs' shapes may not.
    """

    def __init__(self, types: Mapping[str, Any], jagged: Collection[str], growing: Mapping[str, int]) -> None:
        tensors = sum(kind in (Tensor, Tensor | None, Written) for kind in types.values())
        self._jagged = [position for position, name in enumerate(types) if name in jagged]
        self._growing = {position: growing[name] for position, name in enumerate(types) if name in growing}
        self.free_axes = dict.fromkeys(self._jagged, -1) | self._growing
        self._fixed = [position for position in range(tensors) if position not in self.free_axes]
        self.settings = slice(tensors, len(types) - (len(types) - 1 in self._jagged))
        self.has_had_any = False  # many ops never do, and need not look for one

    def _key(self, arguments: tuple[Any, ...]) -> Hashable:
        fixed = [_geometry(arguments[position]) for position in self._fixed]
        jagged = [_jagged_geometry(arguments[position]) for position in self._jagged]
        growing = [_growing_geometry(arguments[position], axis) for position, axis in self._growing.items()]
        return self, _get_threads(), _is_deterministic(), arguments[self.settings], *fixed, *jagged, *growing

    def find(self, arguments: tuple[Any, ...]) -> Shortcut | None:
        if not (self.has_had_any and (shortcut := plans.shortcuts.get(self._key(arguments)))):
            return None
        tensors = (argument for argument in arguments if isinstance(argument, Tensor))
        return shortcut if all(map(memory.is_whole, tensors)) else None

    def fixed_launch(self, arguments: tuple[Any, ...]) -> FixedLaunch | None:
        """If such a call has been made, and was one launch on the CPU. It reads no tensor's values."""
        fix = getattr(self.find(arguments), "fix", None)
        return fix(*arguments) if fix else None

    def keep(self, again: Repeat | Shortcut, arguments: tuple[Any, ...], outputs: Any) -> None:
        assert not (isinstance(again, Repeat) and self._growing) or again.regrow, "nothing would check the lengths"
        shortcut = _repeating(again, arguments, outputs) if isinstance(again, Repeat) else again
        if shortcut and all(_is_dense_at_any_length(arguments[position]) for position in self._jagged):
            self.has_had_any = True
            plans.keep(self._key(arguments), shortcut)


def _geometry(tensor: Tensor | None) -> Hashable:
    """A tensor's part of a key."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def _jagged_geometry(value: Tensor | int | None) -> Hashable:
    """The same for a vector whose length changes with every batch, or for such a length."""
    if not isinstance(value, Tensor):
        return value is None
    return value.stride(), value.dtype, value.device


def _growing_geometry(tensor: Tensor | None, axis: int) -> Hashable:
    """The same for a tensor that grows along `axis`, which counts from the end. Its outer strides change with it."""
    if tensor is None or tensor.dim() < -axis:
        return _geometry(tensor)
    sizes, (*steps, last_step) = [*tensor.shape], tensor.stride()
    sizes[axis] = next_power_of_two(sizes[axis])
    has_aligned_steps = math.gcd(*steps) * tensor.itemsize % 16 == 0
    return *sizes, has_aligned_steps, last_step, tensor.dtype, tensor.device, tensor.data_ptr() % 16


def _is_dense_at_any_length(value: Tensor | int | None) -> bool:
    """`is_contiguous` would not do, as it holds for a vector of one element or none whatever its stride."""
    return not isinstance(value, Tensor) or value.stride() == (1,)


def allocator(tensor: Tensor) -> Callable[[], Tensor]:
    """Makes others like it, without keeping it alive."""
    return partial(torch.empty_strided, tuple(tensor.shape), tensor.stride(), dtype=tensor.dtype, device=tensor.device)


def _picker(launch: Launch, available: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    """Finds the launch's tensors in a later call's `available`."""
    known = [*map(id, available)]
    # Where one tensor came twice, there is no telling which argument the launch meant.
    if not (launch.tensors and all(tensor is None or known.count(id(tensor)) == 1 for tensor in launch.tensors)):
        return None
    return itemgetter(*(known.index(id(tensor)) for tensor in launch.tensors))


def _repeating(again: Repeat, arguments: Sequence[Any], result: Any) -> Shortcut | None:
    (launch, scratch, recheck, zeroed, regrow, mend), is_single = again, isinstance(result, Tensor)
    outputs = [result] if is_single else result or ()
    if not (pick := _picker(launch, (None, scratch, *outputs, *arguments))):
        return None
    zeroed_at = [number for number, output in enumerate(outputs) if output is zeroed]
    plan, new_result = launch.plan, _result_maker(result, zeroed, arguments[0])
    first_scalars, first_size = launch.scalars, 0 if scratch is None else scratch.numel()
    new_scratch = None if scratch is None else _flat_allocator(scratch)

    def repeat(*arguments: Any) -> Any:
        scalars, size = first_scalars, first_size
        if regrow:
            if not (extent := regrow(*arguments)):
                return DECLINED
            scalars, size = plan.binding.scalars(extent[0]), extent[1]
        if recheck:
            recheck(*arguments)
        result, scratch = new_result(arguments[0]), new_scratch(size) if new_scratch and size else None
        available = (None, scratch, result, *arguments) if is_single else (None, scratch, *(result or ()), *arguments)
        plan.start(pick(available), scalars)
        if mend:
            mend(result, *arguments)
        return result

    def fix(*arguments: Any) -> FixedLaunch | None:
        if recheck or mend or not (entry := plan.entry):
            return None
        scalars, size = first_scalars, first_size
        if regrow:
            if not (extent := regrow(*arguments)):
                return None
            scalars, size = plan.binding.scalars(extent[0]), extent[1]
        result, scratch = new_result(arguments[0]), new_scratch(size) if new_scratch and size else None
        results = [result] if is_single else [*(result or ())]
        tensors = pick((None, scratch, *results, *arguments))
        packed, cleared = entry.pack(*[0] * len(tensors), *scalars), next((results[n] for n in zeroed_at), None)
        return FixedLaunch(entry.address, packed, tensors, results, scratch, cleared)

    repeat.fix = fix  # type: ignore[attr-defined]  # an object with two methods would make every call slower
    return repeat


def _flat_allocator(tensor: Tensor) -> Callable[[int], Tensor]:
    return partial(torch.empty, dtype=tensor.dtype, device=tensor.device)


def _result_maker(result: Any, zeroed: Tensor | None, first: Tensor) -> Callable[[Tensor], Any]:
    """From an op's first argument to a new result."""
    if result is None:
        return lambda first: None
    if not isinstance(result, Tensor):
        kind, makers = type(result), [_result_maker(output, zeroed, first) for output in result]
        return lambda first: kind([make(first) for make in makers])
    allocate = allocator(result)
    if result is zeroed:
        return lambda first: allocate().zero_()
    make = torch.empty_like if _is_like(result, first) else lambda first: allocate()  # fewer arguments parse sooner
    return staggering.maker_for(result, make)


def _is_like(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.stride(), a.dtype, a.device) == (b.shape, b.stride(), b.dtype, b.device)
