"""The masked softmax with scales that are on the device, and 8-bit floats at either end. It has no gradient.

The logits are `input * factor * scale * second_scale + mask`, and the result is multiplied by the other two scales.
"""

import torch
from torch import Tensor

from _hpex_kernels.softmax.schedule import SCALED_FORWARD, ScaledProblem, capacity_for
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.checks import NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.scales import check_single
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.softmax import fp8_reference as reference
from hpex_hidet._ops.softmax import launch_over_rows, small_rows
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

DTYPES = torch.bfloat16, torch.float8_e4m3fn
_NO_BOUNDS = 0, *layout.NO_ROWS


class Forward(Arguments):
    input: Tensor
    mask: Tensor | None
    scale: Tensor | None
    second_scale: Tensor | None
    output_scale: Tensor | None
    factor: float
    output_factor: float
    dtype: torch.dtype


def _allocate(call: Forward) -> Tensor:
    """Its errors use Gaudi's names."""
    input, mask = call.input, call.mask
    checks.has_dtype("input", input, DTYPES)
    checks.is_dtype("dtype", call.dtype, DTYPES)
    if not input.dim():
        raise ValueError("input must have at least one axis, got a scalar tensor")
    if mask is not None:
        checks.has_dtype("fused_add", mask, (*checks.DTYPE_NAMES,))
        checks.broadcasts_to("fused_add", mask.shape, input.shape)
        checks.is_beside("fused_add", mask, input)
    check_single("input_scale", call.scale, input)
    check_single("inv_attn_heads", call.second_scale, input)
    check_single("output_scale", call.output_scale, input)
    return input.new_empty(input.shape, dtype=call.dtype)


def _run(device: Device, y: Tensor, call: Forward) -> Repeat | None:
    if not y.numel():
        return None
    checks.fits_kernels("input", y)
    rows, width = y.numel() // y.shape[-1], y.shape[-1]
    x, x_rows = layout.as_rows(call.input, rows, width)
    mask, mask_rows = layout.broadcast_rows(call.mask, y.shape, rows)
    problem = ScaledProblem(
        NAMES[x.dtype],
        NAMES[y.dtype],
        capacity_for(width, device.target),
        layout.aligned(device, x, y, mask),
        None if mask is None else NAMES[mask.dtype],
    )
    return launch_over_rows(
        plan(SCALED_FORWARD, problem, device, (rows, width)),
        y,
        layout.cpu_workers(device, x),
        **dict(x=x, x_rows=x_rows, y=y, mask=mask, mask_rows=mask_rows, statistics=None),
        **dict(starts=None, ends=None, starts_layout=_NO_BOUNDS, ends_layout=_NO_BOUNDS, queries=0),
        scale=call.factor,
        logit_scales=(call.scale, call.second_scale),
        gain=call.output_factor,
        gain_scale=call.output_scale,
    )


def _small_call(call: Named, make: Maker) -> Named:
    small = small_rows(call, make)
    for name in ("scale", "second_scale", "output_scale"):
        small[name] = make.broadcast(call[name], [], make.between(0.5, 1))
    return small | {"mask": make.broadcast(call["mask"], small["input"].shape), "factor": 1.5, "output_factor": 256.0}


softmax_op = Op("softmax_fp8", Forward, _allocate, _run, reference.forward, Family("softmax", _small_call))
