import torch
from torch import Tensor

from hpex_hidet._reference import widened


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def forward(input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    x = widened(input)
    normalized = x * _inverse_rms(x, eps)
    return (normalized if weight is None else normalized * weight).to(dtype)


def backward(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    """The gradients of the input and of the weight, which is empty if there is no weight."""
    x, grad = widened(input), widened(grad)
    r, u = _inverse_rms(x, eps), grad if weight is None else grad * weight
    dx = (r * (u - x * r * r * (u * x).mean(-1, keepdim=True))).to(input.dtype)
    return dx, input.new_empty(0) if weight is None else (grad * x * r).sum_to_size(weight.shape).to(weight.dtype)
