"""The dispatcher leaves out trailing arguments that have their defaults, so those are repeated here."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops import masked_softmax
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autograd import tracks_gradient
from hpex_hidet._ops._core.scales import Scale, constant, shaped, tensor_and_factor, unlisted
from hpex_hidet._ops.fp8_cast import Copy, cast, cast_back
from hpex_hidet._ops.fp8_cast.sums import sum_op
from hpex_hidet._ops.softmax.fp8 import DTYPES, softmax_op
from hpex_hidet.kernels.Fp8Ops import cast_to_fp8_v2

__all__ = ["cast_from_fp8", "cast_to_fp8", "cast_to_fp8_hybrid", "cast_to_fp8_v2", "softmax_fp8", "sum_fp8"]

_MOST_AXES = 63  # one bit of an integer each


def cast_from_fp8(
    input: Tensor, scale: Scale | Sequence[float], out_dtype: torch.dtype, scale_shape: Sequence[int] | None = None
) -> Tensor:
    return cast_back(input, shaped("scale_shape", scale_shape, unlisted("scale", scale, input)), out_dtype)


def cast_to_fp8(
    input: Tensor, scale: Scale, stochastic_rounding: bool, out: Tensor, amax: Tensor
) -> tuple[Tensor, Tensor]:
    """An empty `amax` is left alone."""
    checks.has_dtype("out", out, checks.FP8)
    checks.has_shape("out", out, input.shape)
    checks.has_own_elements("out", out)
    checks.has_dtype("amax", amax, (torch.float32,))
    if amax.numel() > 1:
        raise ValueError(f"amax must have one element or none, got {list(amax.shape)}")
    for name, tensor in ("out", out), ("amax", amax):
        checks.is_beside(name, tensor, input)
        checks.needs_no_gradient(name, tensor)
    codes, largest = cast_to_fp8_v2(input, scale, stochastic_rounding, amax.numel() == 1, out.dtype)
    return out.copy_(codes), amax.copy_(largest) if amax.numel() else amax


def cast_to_fp8_hybrid(
    input: Tensor,
    scale_152: Scale = None,
    scale_143: Scale = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    checks.has_dtype("input", input)
    wide, precise = Copy(torch.float8_e5m2, scale_152, stochastic_rounding), Copy(torch.float8_e4m3fn, scale_143)
    casts = cast(input, wide, precise, is_amax)
    return casts.first, casts.second, casts.amax if is_amax else input.new_empty(0, dtype=torch.float32)


def _check_softmax(input: Tensor, dim: int, input_scale: Scale, output_scale: Scale, fused_add: Tensor | None) -> None:
    """Gaudi raises RuntimeError for each of these."""
    checks.is_tensor("input", input)
    if input.dtype not in DTYPES:
        raise RuntimeError(f"input must have dtype {' or '.join(map(str, DTYPES))}, got {input.dtype}")
    if dim not in (-1, input.dim() - 1):
        raise RuntimeError(f"dim must be the last axis, -1 or {input.dim() - 1}, got {dim}")
    if (input_scale is None) != (output_scale is None):
        raise RuntimeError("input_scale and output_scale must be given together, got only one")
    if input_scale is None and (input.dtype in checks.FP8 or fused_add is not None):
        raise RuntimeError("an FP8 input and fused_add each need input_scale and output_scale, got neither")
    if fused_add is not None and fused_add.dim() != input.dim():
        raise RuntimeError(f"fused_add must have as many axes as input, {input.dim()}, got {list(fused_add.shape)}")


def softmax_fp8(
    input: Tensor,
    dim: int,
    input_scale: Scale = None,
    output_scale: Scale = None,
    inv_attn_heads: Scale = None,
    fused_add: Tensor | None = None,
) -> Tensor:
    _check_softmax(input, dim, input_scale, output_scale, fused_add)
    heads, heads_factor = tensor_and_factor("inv_attn_heads", inv_attn_heads)
    if input_scale is None:
        if heads is None:
            return masked_softmax.forward_op(input, None, None, None, heads_factor, False, torch.bfloat16)
        if isinstance(inv_attn_heads, Tensor) and heads.numel() == 1 and tracks_gradient(input, inv_attn_heads):
            logits = input.float() * inv_attn_heads.float().reshape(())
            return masked_softmax.forward_op(logits, None, None, None, 1.0, False, torch.bfloat16)
    scale, factor = tensor_and_factor("input_scale", input_scale)
    gain, output_factor = tensor_and_factor("output_scale", output_scale)
    mask = None if fused_add is None else constant(fused_add)
    dtype = torch.bfloat16 if input_scale is None else torch.float8_e4m3fn
    factor = checks.real_number("input_scale * inv_attn_heads", factor * heads_factor)
    return softmax_op(constant(input), mask, scale, heads, gain, factor, output_factor, dtype)


def sum_fp8(
    self: Tensor, dim: Sequence[int] | None = None, keepdim: bool = False, out_dtype: torch.dtype | None = None
) -> Tensor:
    checks.is_tensor("self", self)
    if (rank := max(self.dim(), 1)) > _MOST_AXES:
        raise ValueError(f"self may have at most {_MOST_AXES} axes, got {rank}")
    if any(not -rank <= axis < rank for axis in dim or ()):
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
    axes = [axis % rank for axis in dim or range(rank)]
    if len(set(axes)) < len(axes):
        raise ValueError(f"dim must name each axis at most once, got {dim}")
    sums = sum_op(constant(self), sum(1 << axis for axis in axes), out_dtype or self.dtype)
    return sums if keepdim else sums.squeeze(axes)
