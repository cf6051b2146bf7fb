"""The norms."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops import layer_norm as _layer_norm
from hpex_hidet._ops import rms_norm as _rms_norm
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import reduction_dtype, rms_norm_dtype
from hpex_hidet._ops.rms_norm.norm import Norm

__all__ = ["layer_norm", "rms_norm"]

_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def _checked_shape(input: Tensor, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    checks.is_tensor("input", input)
    if not isinstance(normalized_shape, (tuple, list)):
        raise TypeError(f"normalized_shape must be a tuple or list of sizes, got {normalized_shape!r}")
    shape = tuple(normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape must be the last axes of input, {list(input.shape)}, got {list(shape)}")
    return shape


def _flat(name: str, tensor: Tensor | None, shape: tuple[int, ...], axes: int) -> Any:
    """With its last `axes` axes as one."""
    if tensor is None:
        return None
    checks.is_tensor(name, tensor)
    if axes == 1:  # the op checks its shape
        return tensor
    checks.has_shape(name, tensor, shape)
    return tensor.flatten(-axes)


def _normalize(
    norm: Norm,
    dtype_for: Callable[[Tensor], torch.dtype],
    input: Tensor,
    shape: tuple[int, ...],
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    residual: Tensor | None,
) -> Any:
    axes, dtype = len(shape), dtype_for(input)
    rows = input if axes == 1 else input.flatten(-axes)
    weight, bias = _flat("weight", weight, shape, axes), _flat("bias", bias, shape, axes)
    if residual is None:
        y = norm(rows, weight, bias, eps, dtype)
        return y if axes == 1 else y.view(input.shape)
    added = _flat("residual", residual, input.shape, axes)
    y, summed = norm.with_residual(rows, added, weight, bias, eps, torch.promote_types(dtype, residual.dtype))
    return (y, summed) if axes == 1 else (y.view(input.shape), summed.view(input.shape))


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-05,
    *,
    residual: Tensor | None = None,
) -> Any:
    """`(input - mean) / sqrt(variance + eps) * weight + bias`, over the last `len(normalized_shape)` axes.

    The result has the input's dtype. With a `residual`, it is a pair: the norm of `input + residual`, and that sum.
    """
    shape, eps = _checked_shape(input, normalized_shape), checks.real_number("eps", eps)
    return _normalize(_layer_norm.general, reduction_dtype, input, shape, weight, bias, eps, residual)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Any:
    """`input / sqrt(mean(input**2) + eps) * weight`, with the mean over the last `len(normalized_shape)` axes.

    The result has the input's dtype. With a `residual`, it is a pair: the norm of `input + residual`, and that sum.
    As in torch, `eps` defaults to the epsilon of the arithmetic, which is float32's for the 16-bit dtypes too.
    """
    shape = _checked_shape(input, normalized_shape)
    if eps is None:
        is_double = input.dtype is torch.float64 or getattr(residual, "dtype", None) is torch.float64
        eps = _FLOAT64_EPS if is_double else _FLOAT32_EPS
    eps = checks.real_number("eps", eps)
    if residual is not None or len(shape) > 1:
        return _normalize(_rms_norm.general, rms_norm_dtype, input, shape, weight, None, eps, residual)
    if weight is not None:
        checks.is_tensor("weight", weight)
    return _rms_norm.forward_op(input, weight, eps, rms_norm_dtype(input))
