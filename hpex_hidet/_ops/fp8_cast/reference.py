"""The casts, by arithmetic: torch's own conversion does not saturate, so it only ever gets values that it can hold."""

import math
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.fp8_cast.schedule import LARGEST_EXPONENT, RANGES, UNMEASURED
from hpex_hidet._ops._core.checks import NAMES
from hpex_hidet._ops._core.reference import philox, widened
from hpex_hidet._ops.fp8_cast.arguments import Cast, FittedCast, Wanted

LARGEST = {torch.float8_e4m3fn: 448.0, torch.float8_e5m2: 57344.0}
ROW_ALIGNMENT = 16
"""A transposed copy's rows are padded with zeros to a multiple of this, so that a product can load them whole."""

_FLOAT32_STEP = 2.0**-23


def to_fp8(values: Tensor, dtype: torch.dtype, noise: Tensor | None = None) -> Tensor:
    """Saturates, and rounds to nearest even. With `noise` from 0 to 1, it adds that many steps and rounds down."""
    limits = torch.finfo(dtype)
    sizes = values.double().abs().clamp(max=limits.max)
    normal = sizes.clamp(min=limits.smallest_normal)
    power = normal / (2 * torch.frexp(normal).mantissa)
    step = power * limits.eps
    if noise is None:
        steps = (sizes / step).round()
    else:  # a subnormal first keeps as many places as a float32 of the lowest binade has
        steps = ((sizes / power / _FLOAT32_STEP).round() * (_FLOAT32_STEP / limits.eps) + noise).floor()
    return torch.where(values.isnan(), math.nan, (steps * step).copysign(values)).float().to(dtype)


def rounded_to(values: Tensor, dtype: torch.dtype) -> Tensor:
    return to_fp8(values, dtype) if dtype in LARGEST else values.to(dtype)


def as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:]))


def noise_like(input: Tensor, seed: Tensor) -> Tensor:
    """Eight neighbours in a row share one counter of Philox, and get 16 bits each."""
    rows, width = as_matrix(input).shape
    row, group = torch.meshgrid(*(torch.arange(n, device=seed.device) for n in (rows, -(-width // 8))), indexing="ij")
    words = torch.stack(philox([group, row, row * 0, row * 0], seed), -1)
    bits = torch.stack([words & 0xFFFF, words >> 16], -1).flatten(1)
    return bits[:, :width].reshape(input.shape).double() / 2**16


def _widened(input: Tensor) -> Tensor:
    return input.float() if input.dtype in LARGEST else widened(input)


def product(input: Tensor, scale: Tensor | None, factor: float, in_bfloat16: bool) -> Tensor:
    scale = input.new_full((), factor, dtype=torch.float32) if scale is None else scale
    scale = scale.reshape(()) if scale.numel() == 1 else scale
    if in_bfloat16:
        return (_widened(input) * scale.bfloat16().float()).bfloat16()
    return _widened(input) * scale


def cast_back(input: Tensor, scale: Tensor | None, factor: float, dtype: torch.dtype) -> Tensor:
    return product(input, scale, factor, dtype is torch.bfloat16).to(dtype)


def _copies(input: Tensor, seed: Tensor | None, wanted: Wanted) -> list[Tensor]:
    scale, dtype, factor, stochastic, plain, transposed = wanted
    copy = product(input, scale, factor, input.dtype is torch.bfloat16)
    if dtype in LARGEST:
        copy = to_fp8(copy, dtype, noise_like(input, seed) if stochastic and seed is not None else None)
    if not transposed:
        return [copy] * plain
    matrix = as_matrix(copy)
    padded = matrix.new_zeros(matrix.shape[1], len(matrix) + -len(matrix) % ROW_ALIGNMENT)
    padded[:, : len(matrix)] = matrix.T
    return [copy] * plain + [padded]


def largest_size(input: Tensor) -> Tensor:
    return (_widened(input).abs().amax() if input.numel() else input.new_zeros((), dtype=torch.float32)).float()


def cast(*arguments: Any) -> list[Tensor]:
    call = Cast(*arguments)
    copies = [copy for wanted in call.copies for copy in _copies(call.input, call.seed, wanted)]
    return [*copies, largest_size(call.input)] if call.amax else copies


def _fitted(wanted: Wanted, amax: Tensor, margin: int, in_bfloat16: bool) -> Tensor:
    target, most, slack = RANGES[NAMES[wanted.dtype]]
    scale = product(torch.ones_like(amax), wanted.scale, wanted.factor, in_bfloat16).float()
    exponent = (target / amax.clamp(min=torch.finfo(amax.dtype).tiny).double()).log2().floor() - margin
    best = exponent.clamp(-LARGEST_EXPONENT, LARGEST_EXPONENT).exp2().float()
    fits = (scale != UNMEASURED) & (amax * scale <= most) & (scale * slack >= best)
    return torch.where(fits | (amax == 0), scale, best)


def fitted_cast(*arguments: Any) -> list[Tensor]:
    call = FittedCast(*arguments)
    is_finite, in_bfloat16 = call.input.isfinite(), call.input.dtype is torch.bfloat16
    input, amax = call.input.where(is_finite, math.nan), largest_size(call.input.where(is_finite, 0))
    scales = [_fitted(wanted, amax, call.margin, in_bfloat16) for wanted in call.copies]
    pairs = zip(call.copies, scales, strict=True)
    copies = [_copies(input, call.seed, wanted._replace(scale=scale))[0] for wanted, scale in pairs]
    return [*copies, 1 / torch.stack(scales), amax]


def total(input: Tensor, axes: int, dtype: torch.dtype) -> Tensor:
    """Bit i of `axes` says whether to sum along axis i, which is kept."""
    dims = [axis for axis in range(input.dim()) if axes >> axis & 1]
    values = input if input.dtype is torch.float64 else input.float()
    return rounded_to(values.sum(dims, keepdim=True) if dims else values, dtype)
