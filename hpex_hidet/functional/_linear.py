"""The linear layer."""

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.linear import linear_op

__all__ = ["linear"]


def _lowered(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """As autocast does it."""
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, summed in float32 and rounded once.

    `input` is `[..., in_features]`, and `weight` is `[out_features, in_features]` or `[in_features]`. The bias
    broadcasts to the result. All have one dtype, or under autocast are given its own.
    """
    checks.is_tensor("input", input)
    checks.is_tensor("weight", weight)
    if bias is not None:
        checks.is_tensor("bias", bias)
    if dtype := autocast_dtype(input):
        input, weight = _lowered(input, dtype), _lowered(weight, dtype)
        bias = None if bias is None else _lowered(bias, dtype)
    if bias is not None and bias.dtype is not input.dtype:
        checks.has_rows("input", input)
        checks.has_dtype("bias", bias, (input.dtype,))
    if weight.dim() == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return linear_op(input, weight, bias)
    result: Tensor = (
        linear_op(input, weight[None], None)[..., 0] if weight.dim() == 1 else linear_op(input, weight, None)
    )
    if bias is None:
        return result
    checks.broadcasts_to("bias", bias.shape, result.shape)
    checks.is_beside("bias", bias, input)
    return result + bias
