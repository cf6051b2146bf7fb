"""Repeating a call without its checks and its planning, which take longer than a small kernel."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._runtime.device import Memory
from hpex_hidet._runtime.plans import Plan

Shortcut = Callable[..., Any]
"""Takes an op's arguments and gives its results. It serves each call with the key of the one that it was made from."""
DECLINED = object()
"""What a shortcut gives, having done nothing, for lengths that it cannot serve. The call then takes the long way."""
Extent = tuple[Sequence[float], int]
"""A launch's scalars, and the elements of its scratch."""


def geometry(tensor: Tensor | None) -> Hashable:
    """A tensor's part of a key."""
    if tensor is None:
        return None
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.data_ptr() % 16


def jagged_geometry(value: Tensor | int | None) -> Hashable:
    """The same for a vector whose length changes with every batch, or for such a length."""
    if not isinstance(value, Tensor):
        return value is None
    return value.stride(), value.dtype, value.device


def growing_geometry(tensor: Tensor | None, axis: int) -> Hashable:
    """The same for a tensor that grows along `axis`, which counts from the end. Its outer strides change with it."""
    if tensor is None or tensor.dim() < -axis:
        return geometry(tensor)
    sizes, (*steps, last_step) = [*tensor.shape], tensor.stride()
    sizes[axis] = next_power_of_two(sizes[axis])
    has_aligned_steps = math.gcd(*steps) * tensor.itemsize % 16 == 0
    return *sizes, has_aligned_steps, last_step, tensor.dtype, tensor.device, tensor.data_ptr() % 16


def is_dense_at_any_length(value: Tensor | int | None) -> bool:
    """`is_contiguous` would not do, as it holds for a vector of one element or none whatever its stride."""
    return not isinstance(value, Tensor) or value.stride() == (1,)


def allocator(tensor: Tensor) -> Callable[[], Tensor]:
    """Makes others like it, without keeping it alive."""
    return partial(torch.empty_strided, tuple(tensor.shape), tensor.stride(), dtype=tensor.dtype, device=tensor.device)


class Launch(NamedTuple):
    """What `run` may return, in place of making it, when one launch is all that the op does.

    The op gets a shortcut if the launch takes only the op's own tensors, its outputs, and `scratch`.
    """

    plan: Plan[Any]
    tensors: Sequence[Memory]
    scalars: Sequence[float]
    scratch: Tensor | None = None
    recheck: Callable[..., None] | None = None
    """The shortcut gives it the op's tensors, to check the values that `run` did."""
    zeroed: Tensor | None = None
    """The output that `run` has filled with zeros for the launch."""
    regrow: Callable[..., Extent | None] | None = None
    """For an op with growing tensors. It takes a later call's arguments, and checks their lengths and outer strides.
    It gives None unless the same plan serves them."""

    def start(self) -> None:
        self.plan.launch(self.tensors, self.scalars)


def _picker(launch: Launch, available: Sequence[Any]) -> Callable[[Sequence[Any]], Any] | None:
    """Finds the launch's tensors in a later call's `available`."""
    known = [*map(id, available)]
    # Where one tensor came twice, there is no telling which argument the launch meant.
    if not all(tensor is None or known.count(id(tensor)) == 1 for tensor in launch.tensors):
        return None
    return itemgetter(*(known.index(id(tensor)) for tensor in launch.tensors))


def repeating(launch: Launch, arguments: Sequence[Any], tensor_count: int, result: Any) -> Shortcut | None:
    outputs = [result] if isinstance(result, Tensor) else result
    if not (pick := _picker(launch, (None, launch.scratch, *outputs, *arguments))):
        return None
    plan, scalars, recheck, regrow = launch.plan, launch.scalars, launch.recheck, launch.regrow
    new_result, is_single = _result_maker(result, launch.zeroed, arguments[0]), isinstance(result, Tensor)
    size, new_scratch = (
        (0, None) if launch.scratch is None else (launch.scratch.numel(), _flat_allocator(launch.scratch))
    )
    first = scalars, size

    def repeat(*arguments: Any) -> Any:
        if not (extent := regrow(*arguments) if regrow else first):
            return DECLINED
        if recheck:
            recheck(*arguments[:tensor_count])
        (scalars, size), result = extent, new_result(arguments[0])
        scratch = new_scratch(size) if new_scratch and size else None
        available = (None, scratch, result, *arguments) if is_single else (None, scratch, *result, *arguments)
        plan.launch(pick(available), scalars)
        return result

    return repeat


def _flat_allocator(tensor: Tensor) -> Callable[[int], Tensor]:
    return partial(torch.empty, dtype=tensor.dtype, device=tensor.device)


def _result_maker(result: Any, zeroed: Tensor | None, first: Tensor) -> Callable[[Tensor], Any]:
    """From an op's first argument to a new result."""
    if not isinstance(result, Tensor):
        kind, makers = type(result), [_result_maker(output, zeroed, first) for output in result]
        return lambda first: kind([make(first) for make in makers])
    allocate = allocator(result)
    if result is zeroed:
        return lambda first: allocate().zero_()
    return torch.empty_like if _is_like(result, first) else lambda first: allocate()  # fewer arguments parse sooner


def _is_like(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.stride(), a.dtype, a.device) == (b.shape, b.stride(), b.dtype, b.device)
