"""Describes one product to the kernel, copying only what it cannot read in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.gemm.problem import FEW_ROWS, Problem
from _hpex_kernels.gemm.schedule import LINEAR
from hpex_hidet._ops._core import layout
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.fp8_gemm.launch import has_few_tiles, planned
from hpex_hidet._ops.fp8_gemm.operands import readable
from hpex_hidet._runtime.device import Device


def _layout(rows: int = 0, columns: int = 0) -> tuple[int, ...]:
    return rows, columns, 0, 0, 0


class _Operand(NamedTuple):
    memory: Tensor
    layout: tuple[int, ...]
    along_depth: bool


def _operand(device: Device, argument: Tensor, matrix: Tensor, depth_axis: int) -> _Operand:
    """If the matrix is a view of the op's argument, the launch takes the argument, and so can be repeated."""
    read, along_depth = readable(device, matrix, depth_axis, transposes=False)
    strides = [
        stride if size > 1 and read.numel() else 0 for size, stride in zip(read.shape, read.stride(), strict=True)
    ]
    return _Operand(argument if read.data_ptr() == argument.data_ptr() else read, _layout(*strides), along_depth)


def launch(
    device: Device, out: Tensor, a: Tensor, b: Tensor, bias: Tensor | None, *, transposes_b: bool, in_place: bool
) -> Repeat | None:
    """`a` may have any leading axes. `out` is dense, unless the product is added to it `in_place`."""
    if not out.numel():
        return None
    rows, columns, depth = out.numel() // out.shape[-1], out.shape[-1], a.shape[-1]
    left = _operand(device, a, a.reshape(rows, depth), -1)
    right = _operand(device, b, b.mT if transposes_b else b, -2)
    bias, dtype, output = None if bias is None else bias.contiguous(), DTYPE_NAMES[a.dtype], DTYPE_NAMES[out.dtype]
    # A bias's gradient, whose long sums the CPU's program for many rows keeps more accurate.
    sums_rows = device.target.is_cpu and a.dim() == 1 and not right.along_depth
    problem = Problem(
        dtype,
        dtype,
        left.along_depth,
        right.along_depth,
        a_scale=None,
        b_scale=None,
        bias=None if bias is None else DTYPE_NAMES[bias.dtype],
        addend=output if in_place else None,
        output=output,
        few_rows=rows <= FEW_ROWS and not sums_rows,
        few_tiles=has_few_tiles(device, 1, rows, columns),
        aligned=layout.aligned(device, out, bias),
        in_place=in_place,
    )
    chosen, shares = planned(LINEAR, problem, device, (1, rows, columns, depth))
    partials = (
        out.new_empty(shares["splits"] * out.numel(), dtype=torch.float32) if chosen.build.problem.split else None
    )
    started = chosen.launch(
        **dict(a=left.memory, b=right.memory, a_scale=None, b_scale=None, bias=bias, addend=None, out=out),
        **dict(a_layout=left.layout, b_layout=right.layout, a_scale_layout=_layout(), b_scale_layout=_layout()),
        **dict(bias_layout=_layout(0, 1), addend_layout=_layout(out.stride(0) if in_place else 0, 1)),
        **dict(batches=1, batch_sizes=(1, 1), rows=rows, columns=columns, depth=depth, scale=1.0),
        **dict(partials=partials, **shares),
    )
    return Repeat(started, partials)
