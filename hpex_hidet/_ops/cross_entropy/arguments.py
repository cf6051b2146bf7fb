"""The ops' arguments. Classes are on the last axis, and a float target has their probabilities."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core.arguments import Arguments, Written

Reduction = Literal["none", "mean", "sum"]


class Settings(NamedTuple):
    """The fields that every record has, in this order."""

    ignore_index: int
    reduction: Reduction
    label_smoothing: float = 0.0
    scale: float = 1.0
    """Multiplies the logits, before the soft cap."""
    softcap: float | None = None


class Forward(Arguments):
    input: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    scale: float
    softcap: float | None
    dtype: torch.dtype


class Backward(Arguments):
    input: Tensor
    target: Tensor
    weight: Tensor | None
    statistics: Tensor
    divisor: Tensor
    grad: Tensor
    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    scale: float
    softcap: float | None
    wants_dtarget: bool


class InPlace(Arguments):
    """Both passes. `grad` is the gradient of each row's loss, whatever the reduction."""

    input: Written
    target: Tensor
    weight: Tensor | None
    grad: Tensor
    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    scale: float
    softcap: float | None


OverRows = Forward | Backward | InPlace


class Rescaling(Arguments):
    """`out = sums * (grad / divisor)`. Without `sums`, `out` has them."""

    out: Written
    sums: Tensor | None
    grad: Tensor
    divisor: Tensor


class Head(Arguments):
    """A linear layer and its loss. The weight is `[..., classes, features]`, and the input `[tokens, features]`."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: Reduction
    label_smoothing: float
    scale: float
    softcap: float | None
    dtype: torch.dtype
    """Of the products' operands, and of the logits."""
    chunk_size: int | None
    fastest: bool
    """Whether torch may do the products, where it is the faster."""


def settings_of(call: OverRows | Head) -> Settings:
    return Settings(call.ignore_index, call.reduction, call.label_smoothing, call.scale, call.softcap)


def wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype of sums, of class weights and of incoming gradients."""
    return torch.float64 if dtype is torch.float64 else torch.float32
