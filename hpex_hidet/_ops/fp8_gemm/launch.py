"""Chooses the program for a batch of products, and lists its arguments."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.gemm.cuda_schedule import LARGE_TILE
from _hpex_kernels.gemm.problem import FEW_ROWS, Problem
from _hpex_kernels.gemm.schedule import GEMM
from _hpex_kernels.gemm.splitting import depth_splits
from _hpex_kernels.kernel import ITEM_BYTES, Kernel, Target, ceil_div
from hpex_hidet._ops._core import layout
from hpex_hidet._ops._core.checks import DTYPE_NAMES, FP8_NAMES
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.fp8_gemm import operands
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

_OPERANDS = "a", "b", "a_scale", "b_scale", "bias", "addend"


def _part(tensor: Tensor, rank: int, index: int) -> Tensor:
    """What the products at that index of the outermost axis take."""
    return tensor if tensor.dim() < rank else tensor[index if len(tensor) > 1 else 0]


@functools.cache
def _default_tiling(problem: Problem, target: Target) -> Any:
    return GEMM.space(problem, target)[0]


def has_few_tiles(device: Device, batches: int, rows: int, columns: int) -> bool:
    tiles = batches * ceil_div(rows, LARGE_TILE) * ceil_div(columns, LARGE_TILE)
    return not device.target.is_cpu and rows > FEW_ROWS and tiles < device.processors()


def planned(
    kernel: Kernel[Problem, Any], problem: Problem, device: Device, sizes: tuple[int, int, int, int]
) -> tuple[Plan[Any], dict[str, int]]:
    """Also the parameters that share out the work. On CUDA the default tiling says whether to split the depth, and
    the chosen one how often."""
    if device.target.is_cpu:
        chosen = plan(kernel, problem, device, sizes)
        return chosen, chosen.schedule.tasks(problem, *sizes, device.processors())._asdict()
    work = *sizes, device.processors(), ITEM_BYTES[problem.a]
    if depth_splits(_default_tiling(problem, device.target), *work) == 1:
        return plan(kernel, problem, device, sizes), {"splits": 1}
    chosen = plan(kernel, problem._replace(split=True), device, sizes)
    return chosen, {"splits": depth_splits(chosen.schedule, *work)}


def launch(
    device: Device, out: Tensor, a: Tensor, b: Tensor, terms: Sequence[Tensor | None], scale: float
) -> Repeat | None:
    """There are several launches only if more than three batch axes remain after folding."""
    transposes = operands.repays_transposing(device, out)
    a_read, a_along_depth = operands.readable(device, a, -1, transposes)
    b_read, b_along_depth = operands.readable(device, b, -2, transposes)
    terms = [operands.readable_term(term) for term in terms]
    batch = operands.fold([a_read, b_read, *terms], out.shape)
    if batch is None:
        for index, part in enumerate(out):
            parts = [None if term is None else _part(term, out.dim(), index) for term in terms]
            launch(device, part, _part(a, out.dim(), index), _part(b, out.dim(), index), parts, scale)
        return None

    batches, rows, columns, depth = sizes = math.prod(batch.sizes), batch.rows, out.shape[-1], a.shape[-1]
    by_column = [term for term, strides in zip(terms, batch.layouts[2:], strict=True) if strides[1]]
    a_scale, b_scale, bias, addend = (None if term is None else DTYPE_NAMES[term.dtype] for term in terms)
    problem = Problem(
        FP8_NAMES[a.dtype],
        FP8_NAMES[b.dtype],
        a_along_depth,
        b_along_depth,
        a_scale,
        b_scale,
        bias,
        addend,
        DTYPE_NAMES[out.dtype],
        few_rows=rows <= FEW_ROWS,
        few_tiles=has_few_tiles(device, batches, rows, columns),
        aligned=layout.aligned(device, out, *by_column),
    )
    chosen, shares = planned(GEMM, problem, device, sizes)
    partials = (
        out.new_empty(shares["splits"] * out.numel(), dtype=torch.float32) if chosen.build.problem.split else None
    )
    started = chosen.launch(
        **dict(zip(_OPERANDS, (a_read, b_read, *terms), strict=True)),
        **{f"{name}_layout": strides for name, strides in zip(_OPERANDS, batch.layouts, strict=True)},
        **dict(out=out, partials=partials, scale=scale, batch_sizes=batch.sizes[:2], **shares),
        **dict(batches=batches, rows=rows, columns=columns, depth=depth),
    )
    return Repeat(started, partials)
