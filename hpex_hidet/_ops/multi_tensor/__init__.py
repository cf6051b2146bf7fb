"""Applies a rule to lists of tensors, in place: all that the optimizers, clipping and moving averages launch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops.multi_tensor import shards
from hpex_hidet._ops.multi_tensor.batch import Batch, flatten
from hpex_hidet._ops.multi_tensor.op import multi_tensor_op, prepare

__all__ = ["Batch", "apply", "measure", "rehearse", "sum_of_squares"]


def _run(batches: Sequence[Batch]) -> Tensor:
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


def rehearse(batches: Sequence[Batch]) -> None:
    """Raises whatever `apply` would, and runs nothing."""
    with torch._C.DisableTorchFunction():  # a graph's tape takes `data_ptr` for a sign of a launch that it missed
        prepare([shards.local(batch) for batch in batches])


def sum_of_squares(grads: Sequence[Tensor]) -> Tensor:
    """Over every element of every tensor, as `[1, 1]`."""
    return _run([Batch("total", [[_run([Batch("squares", [grads])])]])])
