"""What the ops ask of their arguments."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from _hpex_kernels.cross_entropy.schedule import MEAN, NONE, SUM
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.cross_entropy.arguments import Head, OverRows, Settings, settings_of, wide

REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}


def check_settings(settings: Settings) -> None:
    _, reduction, smoothing, scale, softcap = settings
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, got {smoothing}")
    for name, value in ("scale", scale), ("softcap", softcap):
        if value is not None and not 0 < value < math.inf:
            raise ValueError(f"{name} must be positive and finite, got {value}")


def check_loss(call: OverRows | Head, shape: Sequence[int], dtype: torch.dtype) -> None:
    """For logits of this shape and dtype."""
    check_settings(settings_of(call))
    checks.has_dtype("target", call.target, (torch.int64, *checks.FLOATS))
    checks.has_shape("target", call.target, tuple(shape if call.target.is_floating_point() else shape[:-1]))
    checks.is_beside("target", call.target, call.input)
    if call.weight is not None:
        check_numbers("weight", call.weight, (shape[-1],), call.input, dtype)


def check_numbers(name: str, tensor: Tensor, shape: Sequence[int], beside: Tensor, dtype: torch.dtype) -> None:
    """A tensor that goes with logits of `dtype`, and has the dtype of their sums."""
    checks.has_dtype(name, tensor, (wide(dtype),))
    checks.has_shape(name, tensor, tuple(shape))
    checks.is_beside(name, tensor, beside)


def check_labels(target: Tensor, classes: int, ignore_index: int) -> None:
    """If they are on the host."""
    if not target.is_cpu or target.is_floating_point():
        return
    if (bad := target[((target < 0) | (target >= classes)) & (target != ignore_index)]).numel():
        raise IndexError(
            f"target must be a class, from 0 to {classes - 1}, or ignore_index, {ignore_index}; got {int(bad[0])}"
        )
