"""The op, which takes matrices, and the function that also takes vectors."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.scales import constant
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.fp8_gemm import reference
from hpex_hidet._ops.fp8_gemm.launch import launch
from hpex_hidet._ops.fp8_gemm.small_calls import FP8_GEMM
from hpex_hidet._runtime.device import Device

_TERM_NAMES = "A_scale_inv", "B_scale_inv", "bias", "D"


class Product(Arguments):
    a: Tensor
    b: Tensor
    a_scale: Tensor | None
    b_scale: Tensor | None
    bias: Tensor | None
    addend: Tensor | None
    scale: float
    dtype: torch.dtype

    @property
    def terms(self) -> tuple[Tensor | None, ...]:
        return self.a_scale, self.b_scale, self.bias, self.addend


def _product_shape(a: Tensor, b: Tensor) -> tuple[int, ...]:
    """As `torch.matmul` gives it."""
    for name, operand in (("A", a), ("B", b)):
        checks.has_dtype(name, operand, checks.FP8)
        if not operand.dim():
            raise ValueError(f"{name} must have at least one axis, got a scalar tensor")
    checks.is_beside("B", b, a)
    if a.shape[-1] != b.shape[-min(b.dim(), 2)]:
        raise ValueError(f"B must have a row for each column of A, got {list(a.shape)} times {list(b.shape)}")
    rank = max(a.dim(), b.dim())
    pairs = list(zip(*((1,) * (rank - max(x.dim(), 2)) + x.shape[:-2] for x in (a, b)), strict=True))
    if any(first != 1 and second != 1 and first != second for first, second in pairs):
        raise ValueError(f"the batch axes of A and B must broadcast, got {list(a.shape)} times {list(b.shape)}")
    batch = [second if first == 1 else first for first, second in pairs]
    return *batch, *a.shape[-2:-1], *(b.shape[-1:] if b.dim() > 1 else ())


def _check_terms(terms: Sequence[Tensor | None], a: Tensor, shape: tuple[int, ...]) -> None:
    for name, term in zip(_TERM_NAMES, terms, strict=True):
        if term is not None:
            checks.has_dtype(name, term)
            checks.broadcasts_to(name, term.shape, shape)
            checks.is_beside(name, term, a)


def _allocate(call: Product) -> Tensor:
    a, b, dtype = call.a, call.b, call.dtype
    shape = _product_shape(a, b)
    if min(a.dim(), b.dim()) < 2:
        raise ValueError(f"A and B must have at least two axes, got {list(a.shape)} times {list(b.shape)}")
    _check_terms(call.terms, a, shape)
    if dtype not in checks.FLOATS:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, DTYPE_NAMES))}, got {dtype}")
    if max(math.prod(shape[:-1]), shape[-1], a.shape[-1]) > checks.MAX_EXTENT:
        raise ValueError(
            f"a product may have at most 2**30 rows in all, 2**30 columns and 2**30 terms in a sum, "
            f"got {list(a.shape)} times {list(b.shape)}"
        )
    return a.new_empty(shape, dtype=dtype)


def _run(device: Device, out: Tensor, call: Product) -> Repeat | None:
    return launch(device, out, call.a, call.b, call.terms, call.scale) if out.numel() else None


gemm_op = Op("fp8_gemm", Product, _allocate, _run, reference.gemm, FP8_GEMM)


def _as_term(term: Tensor | None, rank: int) -> Tensor | None:
    """One element may have more axes than the result, as a `[1]` scale of a dot product has."""
    if term is None:
        return None
    return constant(term.reshape(()) if term.dim() > rank and term.numel() == 1 else term)


def fp8_gemm(
    a: Tensor,
    b: Tensor,
    a_scale: Tensor | None = None,
    b_scale: Tensor | None = None,
    bias: Tensor | None = None,
    addend: Tensor | None = None,
    *,
    out_dtype: torch.dtype,
    scale: float = 1.0,
) -> Tensor:
    """`a @ b * scale * a_scale * b_scale + bias + addend`, which has no gradient.

    The operands follow `torch.matmul` and may be transposed views. The other tensors broadcast against the result.
    """
    a, b, has_vector = constant(a), constant(b), a.dim() == 1 or b.dim() == 1
    rank = max(a.dim(), b.dim()) - has_vector
    terms = [_as_term(term, rank) for term in (a_scale, b_scale, bias, addend)]
    if not has_vector:
        return gemm_op(a, b, *terms, scale, out_dtype)
    shape = _product_shape(a, b)
    _check_terms(terms, a, shape)
    for axis, is_vector in ((-1, b.dim() == 1), (-2, a.dim() == 1)):  # the result lacks that axis, and so do the terms
        if is_vector:
            terms = [term if term is None or not term.dim() else term.unsqueeze(axis) for term in terms]
    a, b = a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b
    result: Tensor = gemm_op(a, b, *terms, scale, out_dtype)
    return result.view(shape)
