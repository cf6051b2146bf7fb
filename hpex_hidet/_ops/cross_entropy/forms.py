"""From the forms of call that torch takes, whose classes are on the second axis, to the ops' own."""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.cross_entropy import head, rows, validation
from hpex_hidet._ops.cross_entropy.arguments import Settings, wide

_TARGETS = torch.int64, torch.uint8, *checks.FLOATS


class Goal(NamedTuple):
    """What the logits are held to."""

    target: Tensor
    weight: Tensor | None
    settings: Settings
    dtype: torch.dtype
    """Of the loss."""


def settings_from(
    ignore_index: int, reduction: Any, label_smoothing: float, scale: float, softcap: float | None
) -> Settings:
    """Checks their types. The ops check their values."""
    if not isinstance(ignore_index, (int, numbers.Integral)):
        raise TypeError(f"ignore_index must be an integer, got {type(ignore_index).__name__}")
    if not isinstance(reduction, str):
        raise TypeError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    return Settings(
        int(ignore_index),
        "mean" if reduction == "elementwise_mean" else reduction,  # type: ignore[arg-type]
        checks.real_number("label_smoothing", label_smoothing),
        checks.real_number("scale", scale),
        None if softcap is None else checks.real_number("softcap", softcap),
    )


def _classes_last(tensor: Tensor) -> Tensor:
    return tensor.movedim(1, -1) if tensor.dim() > 2 else tensor


def _goal(shape: Sequence[int], dtype: torch.dtype, target: Tensor, weight: Tensor | None, settings: Settings) -> Goal:
    """For logits of this shape and dtype."""
    checks.is_tensor("target", target)
    checks.has_dtype("target", target, _TARGETS)
    classes, positions = (shape[1], (shape[0], *shape[2:])) if len(shape) > 1 else (shape[0], ())
    has_labels = not target.is_floating_point()
    if target.shape != (positions if has_labels else tuple(shape)):
        raise ValueError(
            f"target must be integer labels of shape {list(positions)} or float probabilities of shape {list(shape)}, "
            f"got {target.dtype} of shape {list(target.shape)}"
        )
    if weight is not None:
        checks.is_tensor("weight", weight)
        checks.has_dtype("weight", weight)
        checks.has_shape("weight", weight, (classes,))
    wants_dweight = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    if has_labels:
        if wants_dweight:
            raise RuntimeError("weight requires a gradient, which it has only when target has probabilities")
        target = target if target.dtype is torch.int64 else target.long()
    else:
        if settings.ignore_index >= 0:
            raise ValueError(f"ignore_index has no meaning when target has probabilities, got {settings.ignore_index}")
        target, dtype = _classes_last(target), torch.promote_types(dtype, target.dtype)
        dtype = dtype if weight is None else torch.promote_types(dtype, weight.dtype)
    weight = None if weight is None else weight.to(wide(dtype))
    if weight is not None and wants_dweight:  # it then gets its gradient through the target's
        validation.check_settings(settings)
        smoothing = settings.label_smoothing
        target = (target.to(weight.dtype) * (1 - smoothing) + smoothing / max(classes, 1)) * weight
        weight, settings = None, settings._replace(label_smoothing=0.0)
    return Goal(target, weight, settings, wide(dtype) if autocast_dtype(target) else dtype)


def cross_entropy(input: Tensor, target: Tensor, weight: Tensor | None, settings: Settings) -> Tensor:
    checks.is_tensor("input", input)
    checks.has_rows("input", input)
    target, weight, settings, dtype = _goal(input.shape, input.dtype, target, weight, settings)
    logits = _classes_last(input.double() if dtype is torch.float64 else input)
    return rows.forward_op(logits, target, weight, *settings, dtype)[0]


def product_dtype(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> torch.dtype:
    """As torch's linear layer: autocast's, or else the one that they all have."""
    checks.is_tensor("input", input)
    checks.has_dtype("input", input)
    lowered = None if input.dtype is torch.float64 else autocast_dtype(input)
    for name, tensor in ("linear_weight", linear_weight), ("linear_bias", linear_bias):
        if tensor is not None or name == "linear_weight":
            checks.is_tensor(name, tensor)
            checks.has_dtype(name, tensor, tuple(checks.DTYPE_NAMES) if lowered else (input.dtype,))  # type: ignore[arg-type]
    return lowered or input.dtype


def _chunk_size(options: Any) -> int | None:
    if options is None:
        return None
    if not hasattr(options, "batch_chunk_size"):
        raise TypeError(f"options must be a LinearCrossEntropyOptions or None, got {type(options).__name__}")
    if (size := options.batch_chunk_size) is not None and (not isinstance(size, int) or size < 1):
        raise ValueError(f"options.batch_chunk_size must be a positive integer or None, got {size!r}")
    return size


def _check_layer(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None) -> None:
    if input.dim() not in (1, 2):
        raise ValueError(f"input must have shape [N, features] or [features], got {list(input.shape)}")
    features, is_matrix = input.shape[-1], linear_weight.dim() == 2
    if not (is_matrix or (linear_weight.dim() > 2 and input.dim() == 2)) or linear_weight.shape[-1] != features:
        raise ValueError(
            f"linear_weight must have shape [C, {features}], or [C, ..., {features}] for a batched input, "
            f"got {list(linear_weight.shape)}"
        )
    if linear_bias is not None:
        checks.has_shape("linear_bias", linear_bias, linear_weight.shape[:-1])


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None,
    target: Tensor,
    weight: Tensor | None,
    settings: Settings,
    options: Any,
) -> Tensor:
    dtype = product_dtype(input, linear_weight, linear_bias)
    _check_layer(input, linear_weight, linear_bias)
    shape = *input.shape[:-1], *linear_weight.shape[:-1]
    target, weight, settings, loss_dtype = _goal(shape, dtype, target, weight, settings)
    if loss_dtype is torch.float64 and dtype is not torch.float64:
        input, linear_weight, dtype = input.double(), linear_weight.double(), loss_dtype
        linear_bias = None if linear_bias is None else linear_bias.double()
    if linear_weight.dim() > 2:
        linear_weight = linear_weight.movedim(0, -2)
        linear_bias = None if linear_bias is None else linear_bias.movedim(0, -1)
    tokens, target = (input, target) if input.dim() == 2 else (input[None], target[None])
    layer = tokens, linear_weight, linear_bias
    loss: Tensor = head.loss_op(*layer, target, weight, *settings, dtype, _chunk_size(options), False)
    return (loss[0] if input.dim() == 1 and loss.dim() else loss).to(loss_dtype)
