"""The norms."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops import rms_norm as _rms_norm
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import rms_norm_dtype

__all__ = ["rms_norm"]

_FLOAT32_EPS, _FLOAT64_EPS = torch.finfo(torch.float32).eps, torch.finfo(torch.float64).eps


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """`input / sqrt(mean(input**2) + eps) * weight`, with the mean over the last `len(normalized_shape)` axes.

    The result has the input's dtype. As in torch, `eps` defaults to the epsilon of the arithmetic, which is
    float32's for the 16-bit dtypes too.
    """
    checks.is_tensor("input", input)
    if weight is not None:
        checks.is_tensor("weight", weight)
    if not isinstance(normalized_shape, (tuple, list)):
        raise TypeError(f"normalized_shape must be a tuple or list of sizes, got {normalized_shape!r}")
    shape, axes = tuple(normalized_shape), len(normalized_shape)
    if axes == 0 or input.shape[-axes:] != shape:
        raise ValueError(f"normalized_shape must be the last axes of input, {list(input.shape)}, got {list(shape)}")
    if eps is None:
        eps = _FLOAT64_EPS if input.dtype is torch.float64 else _FLOAT32_EPS
    eps, dtype = checks.real_number("eps", eps), rms_norm_dtype(input)
    if axes == 1:
        return _rms_norm.forward_op(input, weight, eps, dtype)
    if weight is not None:
        checks.has_shape("weight", weight, shape)
        weight = weight.flatten()
    return _rms_norm.forward_op(input.flatten(-axes), weight, eps, dtype).view(input.shape)
