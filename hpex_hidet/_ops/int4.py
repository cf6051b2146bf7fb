"""Dequantises 4-bit values that are packed along the last axis. Each row of `scale` serves a group of rows."""

import torch
from torch import Tensor

from _hpex_kernels.int4.schedule import DEQUANTIZE, PER_WORD, Problem, ZeroPoint
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._ops.op import Launch, define
from hpex_hidet._reference import int4 as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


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


def _allocate(input: Tensor, scale: Tensor, zero_point: Tensor | None, signed: bool, dtype: torch.dtype) -> Tensor:
    checks.has_dtype("input", input, (torch.int32,))
    if not input.dim():
        raise ValueError("input must have at least one axis, got a scalar tensor")
    if dtype not in DTYPE_NAMES:
        raise TypeError(f"out_dtype must be {' or '.join(map(str, DTYPE_NAMES))}, got {dtype}")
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
        return None, (1, 1, 0, 0, 0)
    if tensor.is_floating_point() and not layout.aligned(device, tensor):  # too rare to deserve a program
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return layout.as_rows(tensor, tensor.numel() // tensor.shape[-1], tensor.shape[-1])


def _run(
    device: Device, y: Tensor, input: Tensor, scale: Tensor, zero_point: Tensor | None, signed: bool, dtype: torch.dtype
) -> Launch | None:
    if not y.numel():
        return None
    checks.fits_kernels("the result", y)
    zeros: ZeroPoint = None if zero_point is None else DTYPE_NAMES.get(zero_point.dtype, "packed")
    problem = Problem(signed, DTYPE_NAMES[scale.dtype], zeros, DTYPE_NAMES[dtype])
    tensors, layouts = zip(*(_as_rows(device, tensor) for tensor in (input, scale, zero_point)), strict=True)
    sizes = scale.numel() // y.shape[-1], y.numel() // scale.numel(), y.shape[-1]
    scalars = *sizes, *sum(layouts, ()), layout.cpu_workers(device, y)
    return Launch(plan(DEQUANTIZE, problem, device, sizes), (*tensors, y), scalars)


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


_FAMILY = Family("int4", _small_call)

dequantize_op = define(
    "int4(Tensor input, Tensor scale, Tensor? zero_point, bool signed, ScalarType dtype) -> Tensor",
    _allocate,
    _run,
    reference.dequantize,
    _FAMILY,
)
