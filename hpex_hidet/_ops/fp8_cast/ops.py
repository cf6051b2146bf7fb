"""Two ops on one kernel. Each scale is a float32 tensor, or else the `factor` that goes with it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.fp8_cast.schedule import CAST, GROUP, ROW_ALIGNMENT, Copy, Problem, ScaleKind
from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.checks import FP8_NAMES
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._ops.op import Launch, define
from hpex_hidet._reference import fp8_cast as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

NAMES: dict[torch.dtype, str] = {**checks.DTYPE_NAMES, **FP8_NAMES}

_ONE_ROW = 1, 1, 0, 0, 0


class _Wanted(NamedTuple):
    """One copy."""

    scale: Tensor | None
    dtype: torch.dtype
    factor: float
    stochastic: bool = False
    plain: bool = True
    transposed: bool = False


def _wanted(scales: Sequence[Tensor | None], options: Sequence[Any]) -> list[_Wanted]:
    pairs = zip(scales, (options[:5], options[5:]), strict=True)
    return [_Wanted(scale, *own) for scale, own in pairs if own[0] is not None]


def check_dtype(name: str, dtype: object, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{name} must be {' or '.join(map(str, allowed))}, got {dtype}")


def _check_scale(scale: Tensor | None, input: Tensor) -> None:
    if scale is not None:
        checks.has_dtype("scale", scale, (torch.float32,))
        checks.is_beside("scale", scale, input)
        if scale.numel() != 1:
            checks.broadcasts_to("scale", scale.shape, input.shape)


def _matrix_shape(input: Tensor) -> tuple[int, int]:
    return math.prod(input.shape[:-1]), input.shape[-1] if input.dim() else 1


def _allocate(
    input: Tensor, scale: Tensor | None, second_scale: Tensor | None, seed: Tensor | None, amax: bool, *options: Any
) -> list[Tensor]:
    checks.has_dtype("input", input, (*checks.FLOATS, *FP8_NAMES))
    outputs = []
    for copy in _wanted((scale, second_scale), options):
        check_dtype("dtype", copy.dtype, checks.FP8)
        _check_scale(copy.scale, input)
        if copy.stochastic:
            _check_seed(seed, input)
        if copy.plain:
            outputs.append(input.new_empty(input.shape, dtype=copy.dtype))
        if copy.transposed:
            rows, width = _matrix_shape(input)
            outputs.append(input.new_empty((width, ceil_div(rows, ROW_ALIGNMENT) * ROW_ALIGNMENT), dtype=copy.dtype))
    return [*outputs, input.new_empty((), dtype=torch.float32)] if amax else outputs


def _check_seed(seed: Any, input: Tensor) -> None:
    checks.is_tensor("seed", seed)
    checks.has_dtype("seed", seed, (torch.int64,))
    checks.has_shape("seed", seed, (1,))
    checks.is_beside("seed", seed, input)


def _scale_rows(scale: Tensor | None, input: Tensor) -> tuple[ScaleKind, Tensor | None, tuple[int, ...]]:
    if scale is None or scale.numel() == 1:
        return "one", scale, _ONE_ROW
    rows, width = _matrix_shape(input)[0], scale.shape[-1]
    scale = layout.with_dense_rows(scale)
    readable, strides = layout.as_rows(expanded := scale.expand(*input.shape[:-1], width), rows, width)
    return "rows" if width == 1 else "columns", scale if readable is expanded else readable, strides


def _launch(
    device: Device,
    outputs: Sequence[Tensor],
    input: Tensor,
    wanted: Sequence[_Wanted],
    seed: Tensor | None = None,
    amax: Tensor | None = None,
) -> Launch:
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
    if needs_rows or not input.is_contiguous() or input.numel() > checks.MAX_EXTENT:
        rows, width = _matrix_shape(input)
        x, x_rows = layout.as_rows(input, rows, width)
        aligned = layout.aligned(device, x, *vectors)
    else:  # one row, however narrow the last axis is
        x, rows, width, x_rows = input, 1, input.numel(), _ONE_ROW
        aligned = x.data_ptr() % 16 == 0
    aligned = device.target.is_cpu or (aligned and width % GROUP == 0)
    problem = Problem(NAMES[input.dtype], tuple(copies), amax is not None, aligned)
    scalars = [rows, width, layout.cpu_workers(device, input), *x_rows, *scalars]
    return Launch(plan(CAST, problem, device, (rows, width)), (x, amax, seed, *tensors), scalars)


def _run(
    device: Device,
    outputs: list[Tensor],
    input: Tensor,
    scale: Tensor | None,
    second_scale: Tensor | None,
    seed: Tensor | None,
    amax: bool,
    *options: Any,
) -> Launch | None:
    if input.numel() and outputs:
        wanted = _wanted((scale, second_scale), options)
        return _launch(device, outputs, input, wanted, seed, outputs[-1] if amax else None)
    if amax:
        outputs[-1].zero_()
    return None


def _allocate_back(input: Tensor, scale: Tensor | None, factor: float, dtype: torch.dtype) -> Tensor:
    checks.has_dtype("input", input, checks.FP8)
    check_dtype("out_dtype", dtype, (*checks.DTYPE_NAMES,))
    _check_scale(scale, input)
    return input.new_empty(input.shape, dtype=dtype)


def _run_back(
    device: Device, y: Tensor, input: Tensor, scale: Tensor | None, factor: float, dtype: torch.dtype
) -> Launch | None:
    return _launch(device, [y], input, [_Wanted(scale, dtype, factor)]) if y.numel() else None


def _small_call(call: Named, make: Maker) -> Named:
    real = call["input"].shape
    shape = [*make.rows(real[:-1], 272), *(make.width(width, 272) for width in real[-1:])]
    small = {"input": make.tensor(call["input"], shape), "factor": 1.5}
    small |= {name: make.broadcast(call[name], shape, make.between(0.5, 4)) for name in call if name.endswith("scale")}
    if "seed" in call:
        small |= {"seed": make.tensor(call["seed"], [1], make.integers(0, 2**62)), "second_factor": 0.75}
    return small


_FAMILY = Family("fp8_cast", _small_call)

_OPTIONS = "ScalarType? {0}dtype, float {0}factor, bool {0}stochastic, bool {0}plain, bool {0}transposed"
cast_op = define(
    "fp8_cast(Tensor input, Tensor? scale, Tensor? second_scale, Tensor? seed, bool amax, "
    f"{_OPTIONS.format('')}, {_OPTIONS.format('second_')}) -> Tensor[]",
    _allocate,
    _run,
    reference.cast,
    _FAMILY,
)
"""Returns, of these, those that were asked for: each copy and then its transpose, which is padded, and last amax."""
cast_back_op = define(
    "fp8_cast_back(Tensor input, Tensor? scale, float factor, ScalarType dtype) -> Tensor",
    _allocate_back,
    _run_back,
    reference.cast_back,
    _FAMILY,
)
