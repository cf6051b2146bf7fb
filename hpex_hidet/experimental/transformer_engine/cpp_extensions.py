"""Casts with the scale of one slot of an `FP8TensorMeta`. They have no gradients."""

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.fp8_cast import Copy, cast, cast_back
from hpex_hidet.experimental.transformer_engine.utils import FP8TensorMeta
from hpex_hidet.hpu._arguments import check_int

__all__ = ["cast_from_fp8", "cast_to_fp8"]


def _slot_of(meta: FP8TensorMeta, field: str, rank: int, slot: int, beside: Tensor) -> Tensor:
    checks.is_tensor(name := f"fp8_meta_tensor.{field}", tensor := getattr(meta, field, None))
    assert tensor is not None
    checks.has_dtype(name, tensor)
    checks.is_beside(name, tensor, beside)
    if tensor.dim() != rank or not tensor.numel():
        raise ValueError(
            f"{name} must have shape {'[slots]' if rank == 1 else '[steps, slots]'}, got {list(tensor.shape)}"
        )
    check_int("fp8_tensor", slot, 0, tensor.shape[-1] - 1)
    return tensor.detach()[..., int(slot)]


def cast_to_fp8(
    inp: Tensor,
    fp8_meta_tensor: FP8TensorMeta,
    fp8_tensor: int,
    otype: torch.dtype,
    stochastic_rounding: bool = False,
    measure_amax: bool = True,
) -> Tensor:
    """`inp * scale`, as `otype`. It sets the slot's `scale_inv`, and with `measure_amax` its newest amax.

    That is the row `amax_history_index` of the history, or row 0 if there is no such field.
    """
    checks.is_tensor("inp", inp)
    if otype not in checks.FP8:
        raise TypeError(f"otype must be {' or '.join(map(str, checks.FP8))}, got {otype}")
    scale, inverse = (_slot_of(fp8_meta_tensor, field, 1, fp8_tensor, inp) for field in ("scale", "scale_inv"))
    amaxes = _slot_of(fp8_meta_tensor, "amax_history", 2, fp8_tensor, inp) if measure_amax else None
    inp = inp if inp.is_floating_point() or inp.is_complex() else inp.float()
    casts = cast(inp, Copy(otype, scale, bool(stochastic_rounding)), amax=amaxes is not None)
    if amaxes is not None and isinstance(row := getattr(fp8_meta_tensor, "amax_history_index", None), Tensor):
        amaxes.index_copy_(0, row.view(1).long() % len(amaxes), casts.amax.view(1).to(amaxes.dtype))
    elif amaxes is not None:
        amaxes[0] = casts.amax
    inverse.copy_(scale.reciprocal())
    return casts.first


def cast_from_fp8(inp: Tensor, fp8_meta_tensor: FP8TensorMeta, fp8_tensor: int, otype: torch.dtype) -> Tensor:
    """`inp * scale_inv`, as `otype`."""
    checks.is_tensor("inp", inp)
    if otype not in checks.DTYPE_NAMES:
        raise TypeError(f"otype must be {' or '.join(map(str, checks.DTYPE_NAMES))}, got {otype}")
    return cast_back(inp, _slot_of(fp8_meta_tensor, "scale_inv", 1, fp8_tensor, inp), otype)
