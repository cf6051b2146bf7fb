"""Two ops on one kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.fp8_cast.schedule import CAST, GROUP, ROW_ALIGNMENT, Copy, Problem, ScaleKind
from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.checks import FP8_NAMES, NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.fp8_cast import reference
from hpex_hidet._ops.fp8_cast.arguments import Cast, CastBack, Wanted
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


def _check_scale(scale: Tensor | None, input: Tensor) -> None:
    if scale is not None:
        checks.has_dtype("scale", scale, (torch.float32,))
        checks.is_beside("scale", scale, input)
        if scale.numel() != 1:
            checks.broadcasts_to("scale", scale.shape, input.shape)


def _matrix_shape(input: Tensor) -> tuple[int, int]:
    return math.prod(input.shape[:-1]), input.shape[-1] if input.dim() else 1


def _allocate(call: Cast) -> list[Tensor]:
    input, outputs = call.input, []
    checks.has_dtype("input", input, (*checks.FLOATS, *FP8_NAMES))
    for copy in call.copies:
        checks.is_dtype("dtype", copy.dtype, checks.FP8)
        _check_scale(copy.scale, input)
        if copy.stochastic:
            check_seed(call.seed, input)
        if copy.plain:
            outputs.append(input.new_empty(input.shape, dtype=copy.dtype))
        if copy.transposed:
            rows, width = _matrix_shape(input)
            outputs.append(input.new_empty((width, ceil_div(rows, ROW_ALIGNMENT) * ROW_ALIGNMENT), dtype=copy.dtype))
    return [*outputs, input.new_empty((), dtype=torch.float32)] if call.amax else outputs


def check_seed(seed: Any, input: Tensor) -> None:
    checks.is_tensor("seed", seed)
    checks.has_dtype("seed", seed, (torch.int64,))
    checks.has_shape("seed", seed, (1,))
    checks.is_beside("seed", seed, input)


def _scale_rows(scale: Tensor | None, input: Tensor) -> tuple[ScaleKind, Tensor | None, tuple[int, ...]]:
    if scale is None or scale.numel() == 1:
        return "one", scale, layout.NO_ROWS
    width = scale.shape[-1]
    readable, strides = layout.broadcast_rows(scale, (*input.shape[:-1], width), _matrix_shape(input)[0])
    return "rows" if width == 1 else "columns", readable, strides


class Matrix(NamedTuple):
    """An input, by the names of the kernels' parameters."""

    x: Tensor
    x_rows: tuple[int, ...]
    rows: int
    width: int


def input_rows(device: Device, input: Tensor, needs_rows: bool, vectors: Sequence[Any] = ()) -> tuple[Matrix, bool]:
    """And whether its groups, and those of the `vectors` of scales, are aligned."""
    if needs_rows or not input.is_contiguous() or input.numel() > checks.MAX_EXTENT:
        rows, width = _matrix_shape(input)
        x, x_rows = layout.as_rows(input, rows, width)
        aligned = layout.aligned(device, x, *vectors)
    else:  # one row, however narrow the last axis is
        x, rows, width, x_rows = input, 1, input.numel(), layout.NO_ROWS
        aligned = x.data_ptr() % 16 == 0
    return Matrix(x, x_rows, rows, width), device.target.is_cpu or (aligned and width % GROUP == 0)


def _launch(
    device: Device,
    outputs: Sequence[Tensor],
    input: Tensor,
    wanted: Sequence[Wanted],
    seed: Tensor | None = None,
    amax: Tensor | None = None,
) -> Repeat:
    checks.fits_kernels("input", input)
    copies, made, scalars, vectors = [], iter(outputs), list[float](), []
    tensors: list[Tensor | None] = []
    for copy in wanted:
        kind, scale, scale_rows = _scale_rows(copy.scale, input)
        copies.append(Copy(NAMES[copy.dtype], kind, copy.stochastic, copy.plain, copy.transposed))
        tensors += [next(made) if copy.plain else None, next(made) if copy.transposed else None, scale]
        scalars += [copy.factor, *scale_rows]
        vectors += [scale] if kind == "columns" else []

    needs_rows = any(copy.transposed or copy.stochastic or copy.scale != "one" for copy in copies)
    (x, x_rows, rows, width), aligned = input_rows(device, input, needs_rows, vectors)
    problem = Problem(NAMES[input.dtype], tuple(copies), amax is not None, aligned)
    launch = plan(CAST, problem, device, (rows, width)).launch(
        **dict(x=x, x_rows=x_rows, amax=amax, seed=seed, tensors=tensors, scalars=scalars, rows=rows, width=width),
        workers=layout.cpu_workers(device, input),
    )
    return Repeat(launch)


def _run(device: Device, outputs: list[Tensor], call: Cast) -> Repeat | None:
    if call.input.numel() and outputs:
        return _launch(device, outputs, call.input, call.copies, call.seed, outputs[-1] if call.amax else None)
    if call.amax:
        outputs[-1].zero_()
    return None


def _allocate_back(call: CastBack) -> Tensor:
    checks.has_dtype("input", call.input, checks.FP8)
    checks.is_dtype("out_dtype", call.dtype, checks.DTYPE_NAMES)
    _check_scale(call.scale, call.input)
    return call.input.new_empty(call.input.shape, dtype=call.dtype)


def _run_back(device: Device, y: Tensor, call: CastBack) -> Repeat | None:
    return _launch(device, [y], call.input, [Wanted(call.scale, call.dtype, call.factor)]) if y.numel() else None


def small_input(real: Tensor, make: Maker) -> Tensor:
    return make.tensor(real, [*make.rows(real.shape[:-1], 272), *(make.width(width, 272) for width in real.shape[-1:])])


def _small_call(call: Named, make: Maker) -> Named:
    small: Named = {"input": small_input(call["input"], make), "factor": 1.5}
    shape = small["input"].shape
    small |= {name: make.broadcast(call[name], shape, make.between(0.5, 4)) for name in call if name.endswith("scale")}
    if "seed" in call:
        small |= {"seed": make.tensor(call["seed"], [1], make.integers(0, 2**62)), "second_factor": 0.75}
    return small


_FAMILY = Family("fp8_cast", _small_call)

cast_op = Op("fp8_cast", Cast, _allocate, _run, reference.cast, _FAMILY)
"""Returns, of these, those that were asked for: each copy and then its transpose, which is padded, and last amax."""
cast_back_op = Op("fp8_cast_back", CastBack, _allocate_back, _run_back, reference.cast_back, _FAMILY)
