"""The sum of an FP8 tensor along the axes whose bits are set in `axes`. They are kept, with one entry each."""

import itertools
import math

import torch
from torch import Tensor

from _hpex_kernels.fp8_sum.schedule import ALIGNMENT, SUM, Problem, piece_for
from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.checks import NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.fp8_cast import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


class Sum(Arguments):
    input: Tensor
    axes: int
    dtype: torch.dtype


def _allocate(call: Sum) -> Tensor:
    input, axes, dtype = call
    checks.has_dtype("self", input, checks.FP8)
    checks.is_dtype("out_dtype", dtype, NAMES)
    return input.new_empty([1 if axes >> axis & 1 else size for axis, size in enumerate(input.shape)], dtype=dtype)


def _steps(shape: torch.Size, axes: int) -> list[tuple[int, int, int]]:
    """The outer size, length and inner size for each run of neighbouring axes, once the later runs are summed."""
    marked = [(bool(axes >> axis & 1), size) for axis, size in enumerate(shape) if size > 1]
    steps, outer, inner = [], math.prod(shape), 1
    for is_summed, run in itertools.groupby(reversed(marked), key=lambda mark: mark[0]):
        length = math.prod(size for _, size in run)
        outer //= length
        if is_summed:
            steps.append((outer, length, inner))
        else:
            inner *= length
    return steps or [(1, 1, inner)]


def _check_size(input: Tensor, outer: int, length: int, inner: int) -> None:
    """Of the first launch, which leaves the most sums."""
    if outer * ceil_div(length, piece_for(inner == 1)) * inner > checks.MAX_EXTENT:
        raise ValueError(f"self may leave at most 2**30 partial sums, got {list(input.shape)}")


def _run(device: Device, y: Tensor, call: Sum) -> Repeat | None:
    input, axes, _ = call
    if not input.numel():
        y.zero_()
        return None
    steps = _steps(input.shape, axes)
    _check_size(input, *steps[0])
    x = input.contiguous()
    while True:
        outer, length, inner = sizes = steps.pop(0)
        aligned = device.target.is_cpu or (x.data_ptr() | (length if inner == 1 else inner)) % ALIGNMENT == 0
        if (pieces := ceil_div(length, piece_for(inner == 1))) > 1:
            steps.insert(0, (outer, pieces, inner))
        sums = x.new_empty(outer * pieces * inner, dtype=torch.float32) if steps else y
        chosen = plan(SUM, Problem(NAMES[x.dtype], NAMES[sums.dtype], inner == 1, aligned), device, sizes)
        workers = layout.cpu_workers(device, x)
        launch = chosen.launch(x=x, y=sums, outer=outer, length=length, inner=inner, workers=workers)
        if not steps:
            return Repeat(launch)
        x = sums


def _small_call(call: Named, make: Maker) -> Named:
    """A summed axis keeps two pieces, if it has them."""
    real, axes = call["input"].shape, call["axes"]
    limits = [piece_for(axis == len(real) - 1) + 1 if axes >> axis & 1 else 8 for axis in range(len(real))]
    return {"input": make.tensor(call["input"], [*map(make.capped, real, limits)])}


sum_op = Op("fp8_sum", Sum, _allocate, _run, reference.total, Family("fp8_cast", _small_call))
