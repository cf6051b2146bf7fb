from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.scales import Scale, shaped, tensor_and_factor, unlisted
from hpex_hidet._ops.fp8_gemm import fp8_gemm as product
from hpex_hidet.gaudi._operators.fp8_results import rounded, wide


def _oriented(name: str, operand: Tensor, transposed: bool) -> Tensor:
    checks.is_tensor(name, operand)
    return operand.mT if transposed and operand.dim() > 1 else operand


def fp8_gemm_v2(
    A: Tensor,
    trans_A: bool,
    B: Tensor,
    trans_B: bool,
    D: Tensor | None,
    out_dtype: torch.dtype,
    A_scale_inv: Scale | Sequence[float] = None,
    B_scale_inv: Scale | Sequence[float] = None,
    bias: Tensor | None = None,
    accumulate: bool = False,
    B_scale_shape: Sequence[int] | None = None,
) -> Tensor:
    a, b = _oriented("A", A, trans_A), _oriented("B", B, trans_B)
    if accumulate and D is None:
        raise RuntimeError("D must be a tensor when accumulate is True, got None")
    a_given = unlisted("A_scale_inv", A_scale_inv, a)
    b_given = shaped("B_scale_shape", B_scale_shape, unlisted("B_scale_inv", B_scale_inv, a))
    a_scale, a_number = tensor_and_factor("A_scale_inv", a_given, checks.FLOATS)
    b_scale, b_number = tensor_and_factor("B_scale_inv", b_given, checks.FLOATS)
    addend = D if accumulate else None
    for name, term in ("bias", bias), ("D", addend):
        if term is not None:
            checks.is_tensor(name, term)
    scale = checks.real_number("A_scale_inv times B_scale_inv", a_number * b_number)
    return rounded(product(a, b, a_scale, b_scale, bias, addend, out_dtype=wide(out_dtype), scale=scale), out_dtype)


def fp8_gemm(
    A: Tensor,
    trans_A: bool,
    B: Tensor,
    trans_B: bool,
    D: Tensor | None,
    out_dtype: torch.dtype,
    A_scale_inv: Scale,
    B_scale_inv: Scale,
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
