"""The linear layer whose weights have 8 or 4 bits, for inference."""

import math

import torch
from torch import Tensor

from _hpex_kernels.quantized_linear.cpu_schedule import CpuSchedule
from _hpex_kernels.quantized_linear.problem import FEW_ROWS, Problem
from _hpex_kernels.quantized_linear.schedule import QUANTIZED_LINEAR
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.quantized_linear import packing, reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


class QuantizedLayer(Arguments):
    input: Tensor
    codes: Tensor
    scales: Tensor
    bias: Tensor | None
    out_features: int


def check_weight(codes: Tensor, scales: Tensor, out_features: int, in_features: int) -> None:
    checks.has_dtype("codes", codes, (torch.int32,))
    checks.has_dtype("scales", scales, (torch.bfloat16,))
    if not (0 <= out_features <= checks.MAX_EXTENT and 0 <= in_features <= checks.MAX_EXTENT):
        raise ValueError(f"weight may have from 0 to 2**30 rows and columns, got {[out_features, in_features]}")
    if codes.dim() != 4 or codes.shape[2] not in packing.BITS:
        raise ValueError(f"codes must have four axes, the third of size 8 or 4, got {list(codes.shape)}")
    codes_shape, scales_shape = packing.shapes(out_features, in_features, codes.shape[2])
    checks.has_shape("codes", codes, codes_shape)
    checks.has_shape("scales", scales, scales_shape)
    checks.is_beside("scales", scales, codes)


def _allocate(call: QuantizedLayer) -> Tensor:
    input, codes, scales, bias, out_features = call
    checks.has_rows("input", input)
    check_weight(codes, scales, out_features, input.shape[-1])
    checks.is_beside("codes", codes, input)
    if math.prod(input.shape[:-1]) > checks.MAX_EXTENT:
        raise ValueError(f"input may have at most 2**30 rows, got {list(input.shape)}")
    if bias is not None:
        checks.has_dtype("bias", bias, (input.dtype,))
        checks.has_shape("bias", bias, (out_features,))
        checks.is_beside("bias", bias, input)
    return input.new_empty(*input.shape[:-1], out_features)


def _readable(device: Device, part: Tensor) -> Tensor:
    dense = part.contiguous()
    return dense if layout.aligned(device, dense) else dense.clone()


def _run(device: Device, out: Tensor, call: QuantizedLayer) -> Repeat | None:
    input, codes, scales, bias, columns = call
    if not out.numel():
        return None
    rows, depth = out.numel() // columns, input.shape[-1]
    x = layout.with_dense_rows(input.reshape(rows, depth))
    bias = None if bias is None else bias.contiguous()
    dtype, aligned = checks.DTYPE_NAMES[out.dtype], layout.aligned(device, x, out, bias)
    problem = Problem(codes.shape[2], dtype, bias is not None, rows <= FEW_ROWS, aligned)
    chosen = plan(QUANTIZED_LINEAR, problem, device, (rows, columns, depth))
    shares, scratch = {}, None
    if isinstance(chosen.schedule, CpuSchedule):
        tasks = chosen.schedule.tasks(problem, rows, columns, depth, device.processors())
        shares, scratch = tasks._asdict(), codes.new_empty(tasks.workers * tasks.worker_words)
    started = chosen.launch(
        x=input if x.data_ptr() == input.data_ptr() else x,  # only a launch of the op's own tensors can be repeated
        **dict(codes=_readable(device, codes), scales=_readable(device, scales), bias=bias, out=out),
        **dict(rows=rows, columns=columns, depth=depth, x_step=x.stride(0), scratch=scratch, **shares),
    )
    return Repeat(started, scratch)


def _sizes(call: Named) -> tuple[int, int, int]:
    """The rows, the depth and the columns."""
    *leading, depth = call["input"].shape
    return math.prod(leading), depth, call["out_features"]


def _small_call(call: Named, make: Maker) -> Named:
    rows, depth, columns = _sizes(call)
    input, bits = call["input"], call["codes"].shape[2]
    matrix = torch.empty_strided(input.shape, input.stride(), dtype=input.dtype, device="meta").reshape(rows, depth)
    rows = rows if rows <= FEW_ROWS else make.width(rows, 144)
    depth, columns = make.width(depth, 656), make.width(columns, 144)
    codes_shape, scales_shape = packing.shapes(columns, depth, bits)
    return {
        "input": make.tensor(matrix, (rows, depth)),
        "codes": make.tensor(call["codes"], codes_shape, make.integers(-(2**31), 2**31)),
        "scales": make.tensor(call["scales"], scales_shape, make.between(-(2.0**-bits), 2.0**-bits)),
        "bias": make.tensor(call["bias"], (columns,)),
        "out_features": columns,
    }


_FAMILY = Family(
    "quantized_linear",
    _small_call,
    label=lambda call: f"x {list(_sizes(call)[1:])} int{call['codes'].shape[2]}",
    flops=lambda call: 2 * math.prod(_sizes(call)),
    keeps_values=lambda name, dtype: False,
)
quantized_linear_op = Op("quantized_linear", QuantizedLayer, _allocate, _run, reference.quantized_linear, _FAMILY)
quantized_linear_op.refuse_gradient("quantized_linear is for inference and has no gradient; train the float weights")
