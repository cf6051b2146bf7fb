"""Dequantises 4-bit values that are packed along the last axis. Each row of `scale` serves a group of rows."""

import torch
from torch import Tensor

from _hpex_kernels.int4.schedule import DEQUANTIZE, PER_WORD, Problem, ZeroPoint
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.int4 import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


class Dequantization(Arguments):
    input: Tensor
    scale: Tensor
    zero_point: Tensor | None
    signed: bool
    dtype: torch.dtype


def _check_scale(scale: Tensor, shape: tuple[int, ...]) -> None:
    checks.has_dtype("scale", scale)
    fits = scale.dim() == len(shape) and scale.shape[:-2] == shape[:-2] and scale.shape[-1] == shape[-1]
    if fits and len(shape) > 1:
        rows, groups = shape[-2], scale.shape[-2]
        fits = rows % groups == 0 if groups else rows == 0
    if not fits:
        raise ValueError(
            f"scale must have the result's shape, {list(shape)}, or one row for each equal group of its rows; "
            f"got {list(scale.shape)}"
        )


def _allocate(call: Dequantization) -> Tensor:
    input, scale, zero_point, _, dtype = call
    checks.has_dtype("input", input, (torch.int32,))
    if not input.dim():
        raise ValueError("input must have at least one axis, got a scalar tensor")
    checks.is_dtype("out_dtype", dtype, DTYPE_NAMES)
    shape = (*input.shape[:-1], input.shape[-1] * PER_WORD)
    _check_scale(scale, shape)
    checks.is_beside("scale", scale, input)
    if zero_point is not None:
        checks.has_dtype("zero_point", zero_point, (torch.int32, *checks.FLOATS))
        width = shape[-1] if zero_point.is_floating_point() else input.shape[-1]
        checks.has_shape("zero_point", zero_point, (*scale.shape[:-1], width))
        checks.is_beside("zero_point", zero_point, input)
    return input.new_empty(shape, dtype=dtype)


def _as_rows(device: Device, tensor: Tensor | None) -> tuple[Tensor | None, tuple[int, ...]]:
    if tensor is None:
        return None, layout.NO_ROWS
    if tensor.is_floating_point() and not layout.aligned(device, tensor):  # too rare to deserve a program
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return layout.as_rows(tensor, tensor.numel() // tensor.shape[-1], tensor.shape[-1])


def _run(device: Device, y: Tensor, call: Dequantization) -> Repeat | None:
    input, scale, zero_point, signed, dtype = call
    if not y.numel():
        return None
    checks.fits_kernels("the result", y)
    zeros: ZeroPoint = None if zero_point is None else DTYPE_NAMES.get(zero_point.dtype, "packed")
    problem = Problem(signed, DTYPE_NAMES[scale.dtype], zeros, DTYPE_NAMES[dtype])
    groups, group_rows, width = sizes = scale.numel() // y.shape[-1], y.numel() // scale.numel(), y.shape[-1]
    named = dict(y=y, groups=groups, group_rows=group_rows, width=width, workers=layout.cpu_workers(device, y))
    named["packed"], named["packed_layout"] = _as_rows(device, input)
    named["scale"], named["scale_layout"] = _as_rows(device, scale)
    named["zero_point"], named["zero_layout"] = _as_rows(device, zero_point)
    return Repeat(plan(DEQUANTIZE, problem, device, sizes).launch(**named))


def _small_call(call: Named, make: Maker) -> Named:
    input, scale, zero_point = call["input"], call["scale"], call["zero_point"]
    rows = groups = [min(size, 2) for size in input.shape[:-2]]
    words = make.width(input.shape[-1], 32)
    if input.dim() > 1:
        groups, rows = [*groups, 3], [*rows, 3 * make.capped(input.shape[-2] // scale.shape[-2], 32)]
    packed, is_packed = make.integers(-(2**31), 2**31), zero_point is not None and not zero_point.is_floating_point()
    zero_shape = (*groups, words if is_packed else words * PER_WORD)
    return {
        "input": make.tensor(input, (*rows, words), packed),
        "scale": make.tensor(scale, (*groups, words * PER_WORD)),
        "zero_point": make.tensor(zero_point, zero_shape, packed if is_packed else None),
    }


dequantize_op = Op("int4", Dequantization, _allocate, _run, reference.dequantize, Family("int4", _small_call))
dequantize_op.refuse_gradient("convert_from_int4 and convert_from_uint4 have no gradient: detach scale and zero_point")
