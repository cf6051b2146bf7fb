import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops import checks
from hpex_hidet._ops.fp8_gemm import fp8_gemm as product

Scale = Tensor | float | Sequence[float] | None


def _oriented(name: str, operand: Tensor, transposed: bool) -> Tensor:
    checks.is_tensor(name, operand)
    checks.needs_no_gradient(name, operand)
    return operand.mT if transposed and operand.dim() > 1 else operand


def _split_scale(name: str, scale: Scale, place: torch.device) -> tuple[Tensor | None, float]:
    """A tensor and a number whose product it is. One number needs no upload, so it can be captured in a graph."""
    if scale is None or isinstance(scale, Tensor):
        return scale, 1.0
    numbers = [checks.real_number(name, one) for one in (scale if isinstance(scale, Sequence) else [scale])]
    return (None, numbers[0]) if len(numbers) == 1 else (torch.tensor(numbers, dtype=torch.float32, device=place), 1.0)


def _reshaped(scale: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    count = 1 if scale is None else scale.numel()
    if math.prod(shape) != count or any(size < 0 for size in shape):
        raise RuntimeError(f"B_scale_shape must hold the {count} elements of B_scale_inv, got {list(shape)}")
    return None if scale is None else scale.reshape(shape)


def fp8_gemm_v2(
    A: Tensor,
    trans_A: bool,
    B: Tensor,
    trans_B: bool,
    D: Tensor | None,
    out_dtype: torch.dtype,
    A_scale_inv: Scale = None,
    B_scale_inv: Scale = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    B_scale_shape: Sequence[int] | None = None,
) -> Tensor:
    a, b = _oriented("A", A, trans_A), _oriented("B", B, trans_B)
    if accumulate and D is None:
        raise RuntimeError("D must be a tensor when accumulate is True, got None")
    a_scale, a_number = _split_scale("A_scale_inv", A_scale_inv, a.device)
    b_scale, b_number = _split_scale("B_scale_inv", B_scale_inv, a.device)
    terms = {"A_scale_inv": a_scale, "B_scale_inv": b_scale, "bias": bias, "D": D if accumulate else None}
    for name, term in terms.items():
        if term is not None:
            checks.is_tensor(name, term)
            checks.needs_no_gradient(name, term)
    if B_scale_shape is not None and B_scale_inv is not None:
        terms["B_scale_inv"] = _reshaped(b_scale, B_scale_shape)
    scale = checks.real_number("A_scale_inv times B_scale_inv", a_number * b_number)
    return product(a, b, *terms.values(), out_dtype=out_dtype, scale=scale)


def fp8_gemm(
    A: Tensor,
    trans_A: bool,
    B: Tensor,
    trans_B: bool,
    D: Tensor | None,
    out_dtype: torch.dtype,
    A_scale_inv: Tensor | None,
    B_scale_inv: Tensor | None,
    bias: Tensor | None,
    accumulate: bool,
    out: Tensor,
) -> Tensor:
    """By way of a new tensor, so `out` may be `D`, or overlap any other argument."""
    result = fp8_gemm_v2(A, trans_A, B, trans_B, D, out_dtype, A_scale_inv, B_scale_inv, bias, accumulate)
    checks.is_tensor("out", out)
    checks.has_dtype("out", out, (out_dtype,))
    checks.has_shape("out", out, result.shape)
    checks.is_beside("out", out, result)
    checks.has_own_elements("out", out)
    checks.needs_no_gradient("out", out)
    return out.copy_(result)
