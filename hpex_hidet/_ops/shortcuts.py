"""Repeating a call without its checks and its planning, which take longer than a small kernel."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._runtime.device import Memory
from hpex_hidet._runtime.plans import Plan

Shortcut = Callable[..., Any]
"""Takes an op's arguments and gives its results. It serves each call with the key of the one that it was made from."""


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


def is_dense_at_any_length(value: Tensor | int | None) -> bool:
    """`is_contiguous` would not do, as it holds for a vector of one element or none whatever its stride."""
    return not isinstance(value, Tensor) or value.stride() == (1,)


def allocator(tensor: Tensor) -> Callable[[], Tensor]:
    """Makes others like it, without keeping it alive."""
    return partial(torch.empty_strided, tuple(tensor.shape), tensor.stride(), dtype=tensor.dtype, device=tensor.device)


class Launch(NamedTuple):
    """What `run` may return, in place of making it, when one launch is all that the op does.

    The op gets a shortcut if the launch takes only the op's own tensors, its output or list of them, and `scratch`.
    """

    plan: Plan[Any]
    tensors: Sequence[Memory]
    scalars: Sequence[float]
    scratch: Tensor | None = None
    recheck: Callable[..., None] | None = None
    """For an op with one output. The shortcut gives it the op's tensors, to check the values that `run` did."""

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
    is_list = isinstance(result, list)
    outputs = result if is_list else [result]
    if not (pick := _picker(launch, (None, launch.scratch, *outputs, *arguments))):
        return None
    plan, scalars, recheck, allocators = launch.plan, launch.scalars, launch.recheck, [*map(allocator, outputs)]
    new_scratch = None if launch.scratch is None else allocator(launch.scratch)
    is_like_first = not is_list and _is_like(result, arguments[0])

    def for_one(*arguments: Any) -> Tensor:
        if recheck:
            recheck(*arguments[:tensor_count])
        output = torch.empty_like(arguments[0]) if is_like_first else allocators[0]()  # fewer arguments parse sooner
        plan.launch(pick((None, new_scratch and new_scratch(), output, *arguments)), scalars)
        return output

    def for_list(*arguments: Any) -> list[Tensor]:
        outputs = [allocate() for allocate in allocators]
        plan.launch(pick((None, new_scratch and new_scratch(), *outputs, *arguments)), scalars)
        return outputs

    return for_list if is_list else for_one


def _is_like(a: Tensor, b: Tensor) -> bool:
    return (a.shape, a.stride(), a.dtype, a.device) == (b.shape, b.stride(), b.dtype, b.device)
