from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def forward(input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    x = widened(input)
    normalized = x * _inverse_rms(x, eps)
    return (normalized if weight is None else normalized * weight).to(dtype)


def with_statistics(input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return forward(input, weight, eps, dtype), _inverse_rms(widened(input), eps)


def backward(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the weight, which is empty if there is no weight."""
    return backward_from_statistics(grad, input, weight, _inverse_rms(widened(input), eps))


def backward_from_statistics(
    grad: Tensor, input: Tensor, weight: Tensor | None, inverse_rms: Tensor
) -> tuple[Tensor, Tensor]:
    x, grad = widened(input), widened(grad)
    r, u = widened(inverse_rms), grad if weight is None else grad * weight
    dx = (r * (u - x * r * r * (u * x).mean(-1, keepdim=True))).to(input.dtype)
    return dx, input.new_empty(0) if weight is None else (grad * x * r).sum_to_size(weight.shape).to(weight.dtype)


def _centered(input: Tensor, centered: bool) -> Tensor:
    x = widened(input)
    return x - x.mean(-1, keepdim=True) if centered else x


def _gain(weight: Tensor | None, offset: float) -> Tensor | None:
    return None if weight is None else widened(weight) + offset


def general(
    centered: bool,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    offset: float,
) -> Tensor:
    x = _centered(input, centered)
    y = forward(x, _gain(weight, offset), eps, x.dtype)
    return (y if bias is None else y + bias).to(dtype)


def with_residual(centered: bool, input: Tensor, residual: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    summed = input + residual
    return general(centered, summed, *rest), summed


def general_backward(
    centered: bool,
    grad: Tensor,
    sum_grad: Tensor | None,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    offset: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias. That of an absent one is empty."""
    dx, dweight = backward(grad, _centered(input, centered), _gain(weight, offset), eps)
    dx = _centered(dx, centered) + (0 if sum_grad is None else sum_grad)
    dbias = input.new_empty(0) if bias is None else widened(grad).sum_to_size(bias.shape).to(bias.dtype)
    return dx.to(input.dtype), dweight.to(input.dtype if weight is None else weight.dtype), dbias
