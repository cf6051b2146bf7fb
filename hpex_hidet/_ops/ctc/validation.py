"""What CTC asks of its arguments: their shapes always, and their values where the host can see them for free."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from _hpex_kernels.ctc.schedule import MEAN, NONE, SUM
from hpex_hidet._ops._core import checks

Reduction = Literal["none", "mean", "sum"]
REDUCTIONS = {"none": NONE, "mean": MEAN, "sum": SUM}
INTEGERS = torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8


def sizes_of(log_probs: Tensor) -> tuple[int, int, int]:
    """Frames, batch and classes. An unbatched call has a batch of one."""
    shape = log_probs.shape
    return shape[0], shape[1] if len(shape) == 3 else 1, shape[-1]


def check_shapes(log_probs: Tensor, integers: Sequence[Tensor], blank: int, reduction: str) -> None:
    targets, input_lengths, target_lengths = integers
    checks.has_dtype("log_probs", log_probs)
    if log_probs.dim() not in (2, 3):
        raise ValueError(f"log_probs must have shape [T, N, C] or [T, C], got {list(log_probs.shape)}")
    _, batch, classes = sizes_of(log_probs)
    if targets.dim() != 1 and (targets.dim() != 2 or targets.shape[0] != batch):
        raise ValueError(f"targets must have shape [{batch}, S] or [sum(target_lengths)], got {list(targets.shape)}")
    for name, tensor in ("targets", targets), ("input_lengths", input_lengths), ("target_lengths", target_lengths):
        if tensor.numel():  # `torch.tensor([])` is float32
            checks.has_dtype(name, tensor, INTEGERS)
        if name != "targets":
            checks.has_shape(name, tensor, (batch,))
        if not tensor.is_cpu:
            checks.is_beside(name, tensor, log_probs)
    if not 0 <= blank < classes:
        raise IndexError(f"blank must be a class, from 0 to {classes - 1}, got {blank}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")


def check_sizes(log_probs: Tensor, targets: Tensor) -> None:
    for name, tensor in ("log_probs", log_probs), ("targets", targets):
        if max(tensor.shape) > checks.MAX_EXTENT // 4:
            raise ValueError(f"{name} may have at most 2**28 elements along each axis, got {list(tensor.shape)}")


def _check_range(name: str, values: Tensor, most: int, meaning: str, error: type[Exception] = ValueError) -> None:
    for value in map(int, torch.aminmax(values) if values.numel() else ()):
        if not 0 <= value <= most:
            raise error(f"{name} must be {meaning}, from 0 to {most}, got {value}")


def check_values(log_probs: Tensor, targets: Tensor, input_lengths: Tensor, target_lengths: Tensor) -> None:
    """Of those that are on the host."""
    (frames, _, classes), width = sizes_of(log_probs), targets.shape[-1]
    if input_lengths.is_cpu:
        _check_range("input_lengths", input_lengths, frames, "counts of the frames of log_probs")
    if not target_lengths.is_cpu:
        return
    _check_range("target_lengths", target_lengths, width, "counts of the labels of targets")
    if targets.dim() == 1 and (total := int(target_lengths.sum())) != width:
        raise ValueError(f"target_lengths must sum to the length of concatenated targets, {width}, got {total}")
    if targets.is_cpu:
        used = targets if targets.dim() == 1 else targets[torch.arange(width, device="cpu") < target_lengths[:, None]]
        _check_range("targets", used, classes - 1, "classes", IndexError)
