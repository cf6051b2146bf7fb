import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened


def forward(input: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    return torch.softmax(input, -1, dtype=dtype)


def backward(grad: Tensor, output: Tensor, dtype: torch.dtype) -> Tensor:
    grad, y = widened(grad), widened(output)
    return (y * (grad - (grad * y).sum(-1, keepdim=True))).to(dtype)
