from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops import fp8_cast
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.scales import shaped, unlisted

__all__ = ["cast_to_fp8_v2"]


def cast_to_fp8_v2(
    input: Tensor,
    scale: Tensor | float | Sequence[float] | None = None,
    stochastic_rounding: bool = False,
    is_amax: bool = False,
    dtype: torch.dtype | None = None,
    scale_shape: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `input * scale` in `dtype`, saturated, and the input's largest magnitude, or else an empty tensor.

    `dtype` is `torch.float8_e4m3fn` or `torch.float8_e5m2`. The scale is reshaped to `scale_shape`, and then broadcasts
    to the input. `is_amax` asks for the magnitude, which is taken before scaling.
    """
    checks.is_tensor("input", input)
    if dtype not in checks.FP8:
        raise TypeError(f"dtype must be {' or '.join(map(str, checks.FP8))}, got {dtype}")
    if input.dtype in checks.FP8:
        if dtype is not input.dtype:
            raise RuntimeError(f"dtype must be that of an FP8 input, {input.dtype}, got {dtype}")
        if is_amax:
            raise RuntimeError("is_amax must be False for an FP8 input")
    scale = shaped("scale_shape", scale_shape, unlisted("scale", scale, input))
    copy = fp8_cast.Copy(dtype, scale, bool(stochastic_rounding))
    casts = fp8_cast.cast(input, copy, amax=bool(is_amax))
    return casts.first, casts.amax if is_amax else input.new_empty(0, dtype=torch.float32)
