import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened


def forward(input: Tensor, function: str, dtype: torch.dtype) -> Tensor:
    return getattr(torch, function)(widened(input)).to(dtype)


def backward(output: Tensor, grad: Tensor, function: str, dtype: torch.dtype) -> Tensor:
    y, grad = widened(output), widened(grad)
    if function == "exp":
        return (grad * y).to(dtype)
    return (grad / (2 * y) if function == "sqrt" else -0.5 * grad * y**3).to(dtype)
