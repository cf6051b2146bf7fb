"""Applies a rule to lists of tensors, in place: all that the optimizers, clipping and moving averages launch."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from hpex_hidet._ops.multi_tensor import shards
from hpex_hidet._ops.multi_tensor.batch import Batch, flatten, unflatten
from hpex_hidet._ops.multi_tensor.op import allocate, multi_tensor_op, prepare

__all__ = ["Batch", "apply", "measure", "rehearsal", "sum_of_squares"]

_is_rehearsal = ContextVar("is_rehearsal", default=False)


def _run(batches: Sequence[Batch]) -> Tensor:
    if _is_rehearsal.get():
        with torch._C.DisableTorchFunction():  # a graph's tape takes `data_ptr` for a sign of a launch that it missed
            prepare(
                unflatten(*flatten([shards.local(batch) for batch in batches] if shards.any_in(batches) else batches))
            )
        return allocate(batches, torch.float32)
    if not shards.any_in(batches):
        return multi_tensor_op(*flatten(batches))
    found = multi_tensor_op(*flatten([shards.local(batch) for batch in batches]))
    shards.finish(batches, found)
    return found


def apply(batches: Sequence[Batch]) -> None:
    """Runs the batches in order. All are checked and compiled first, so a call that is refused changes nothing."""
    if batches := [batch for batch in batches if batch.rows]:
        _run(batches)


def measure(batches: Sequence[Batch]) -> Sequence[Tensor]:
    """The same for rules that measure, giving `[rows, measures]` for each batch. A DTensor is measured whole."""
    return _run(batches).split([batch.rows for batch in batches]) if batches else []


@contextmanager
def rehearsal() -> Iterator[None]:
    """Within it, calls raise whatever they would, but run nothing. Their measures are not set."""
    token = _is_rehearsal.set(True)
    try:
        yield
    finally:
        _is_rehearsal.reset(token)


def sum_of_squares(grads: Sequence[Tensor]) -> Tensor:
    """Over every element of every tensor, as `[1, 1]`."""
    return _run([Batch("total", [[_run([Batch("squares", [grads])])]])])
