"""The products in plain PyTorch."""

import torch
from torch import Tensor


def product(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Summed in float32 or wider, and rounded once."""
    wide = torch.promote_types(torch.promote_types(a.dtype, dtype), torch.float32)
    with torch.autocast(a.device.type, enabled=False):
        result = a.to(wide) @ b.to(wide)
    return (result if bias is None else result + bias).to(dtype)


def add_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    out.copy_(product(a, b, out, out.dtype))


def linear(input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return product(input, weight.mT, bias, input.dtype)
