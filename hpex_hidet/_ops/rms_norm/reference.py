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
