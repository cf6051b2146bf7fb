import torch
from torch import Tensor


def gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None,
    b_scale: Tensor | None,
    bias: Tensor | None,
    addend: Tensor | None,
    scale: float,
    dtype: torch.dtype,
) -> Tensor:
    """In float32, rounded once. With float64 operands, or for a float64 result, it is float64 throughout."""
    is_double = torch.float64 in (a.dtype, dtype)
    wide = torch.float64 if is_double else torch.float32
    with torch.autocast(a.device.type, enabled=False):
        result = a.to(wide) @ b.to(wide) * scale
    for factor in (a_scale, b_scale):
        result = result if factor is None else result * factor.to(wide)
    for term in (bias, addend):
        result = result if term is None else result + term.to(wide)
    return result if is_double else result.to(dtype)
