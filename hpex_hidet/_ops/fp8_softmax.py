"""The masked softmax with scales that are on the device, and 8-bit floats at either end. It has no gradient.

The logits are `input * factor * scale * second_scale + mask`, and the result is multiplied by the other two scales.
"""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.softmax.schedule import SCALED_FORWARD, ScaledProblem, capacity_for
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._ops.fp8_cast.ops import NAMES, check_dtype
from hpex_hidet._ops.fp8_scales import check_single
from hpex_hidet._ops.masked_softmax import broadcast_rows
from hpex_hidet._ops.op import Launch, define
from hpex_hidet._ops.softmax import launch_over_rows, small_rows
from hpex_hidet._reference import fp8_softmax as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

DTYPES = torch.bfloat16, torch.float8_e4m3fn
_SCALE_NAMES = "input_scale", "inv_attn_heads", "output_scale"  # Gaudi's
_NO_SPANS = (0,) * 13  # the height of a triangle, and the layouts of the two bounds


def _allocate(input: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    *scales, _, _, dtype = rest
    checks.has_dtype("input", input, DTYPES)
    check_dtype("dtype", dtype, DTYPES)
    if not input.dim():
        raise ValueError("input must have at least one axis, got a scalar tensor")
    if mask is not None:
        checks.has_dtype("fused_add", mask, (*checks.DTYPE_NAMES,))
        checks.broadcasts_to("fused_add", mask.shape, input.shape)
        checks.is_beside("fused_add", mask, input)
    for name, scale in zip(_SCALE_NAMES, scales, strict=True):
        check_single(name, scale, input)
    return input.new_empty(input.shape, dtype=dtype)


def _run(device: Device, y: Tensor, input: Tensor, mask: Tensor | None, *rest: Any) -> Launch | None:
    if not y.numel():
        return None
    checks.fits_kernels("input", y)
    *scales, factor, output_factor, dtype = rest
    rows, width = y.numel() // y.shape[-1], y.shape[-1]
    (x, x_rows), (mask, mask_rows) = layout.as_rows(input, rows, width), broadcast_rows(mask, y.shape, rows)
    problem = ScaledProblem(
        NAMES[x.dtype],
        NAMES[dtype],
        capacity_for(width, device.target),
        layout.aligned(device, x, y, mask),
        None if mask is None else checks.DTYPE_NAMES[mask.dtype],
    )
    tensors = x, y, None, None, mask, None, *scales
    scalars = *x_rows, factor, *_NO_SPANS, *mask_rows, output_factor
    chosen = plan(SCALED_FORWARD, problem, device, (rows, width))
    return launch_over_rows(chosen, y, tensors, scalars, layout.cpu_workers(device, x))


def _small_call(call: Named, make: Maker) -> Named:
    small = small_rows(call, make)
    for name in ("scale", "second_scale", "output_scale"):
        small[name] = make.broadcast(call[name], [], make.between(0.5, 1))
    return small | {"mask": make.broadcast(call["mask"], small["input"].shape), "factor": 1.5, "output_factor": 256.0}


_FAMILY = Family("softmax", _small_call)

softmax_op = define(
    "softmax_fp8(Tensor input, Tensor? mask, Tensor? scale, Tensor? second_scale, Tensor? output_scale, float factor, "
    "float output_factor, ScalarType dtype) -> Tensor",
    _allocate,
    _run,
    reference.forward,
    _FAMILY,
)
