"""Softmax over the last axis."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.row_schedule import CudaRows
from _hpex_kernels.softmax.schedule import BACKWARD, FORWARD, Problem, capacity_for
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._ops.op import Launch, define, differentiate_with
from hpex_hidet._reference import softmax as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.occupancy import resident_blocks
from hpex_hidet._runtime.plans import Plan, plan

INPUT = "input (inp)"  # torch's name and Gaudi's
_WIDE_ROW = 40_000
_FAST_SLACK = 0.01
_LEAST_PART = 4096  # columns, of a row that blocks share


def _allocate(input: Tensor, dtype: torch.dtype, fast: bool = False) -> Tensor:
    checks.has_dtype(INPUT, input)
    return torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)


def _blocks_per_row(chosen: Plan[CudaRows], rows: int, width: int) -> int:
    """Rows that would leave multiprocessors idle are shared among one wave of blocks."""
    schedule, processors = chosen.schedule, chosen.device.processors()
    if schedule.held or rows >= processors:  # a held row is too short to repay a second launch
        return 1
    wave = min(schedule.resident, resident_blocks(chosen.build, stage=-1)) * processors
    return min(wave // rows, ceil_div(width, _LEAST_PART), schedule.threads)  # a thread reads one block's sums


def launch_over_rows(
    chosen: Plan[Any], output: Tensor, tensors: Sequence[Tensor | None], scalars: Sequence[float], threads: int
) -> Launch:
    """For every softmax kernel. Its scalars start with the rows, their width and the workers, and `scalars` are the
    rest. The workers are `threads` on the CPU. On CUDA they are each row's blocks, whose sums follow `tensors`."""
    width = output.shape[-1] if output.dim() else 1
    rows = output.numel() // width
    if chosen.device.target.is_cpu:
        return Launch(chosen, tensors, (rows, width, threads, *scalars))
    blocks = _blocks_per_row(chosen, rows, width)
    partials = output.new_empty((rows, blocks, 2), dtype=torch.float32) if blocks > 1 else None
    return Launch(chosen, (*tensors, partials), (rows, width, blocks, *scalars), scratch=partials)


def _launch(
    kernel: Any, device: Device, output: Tensor, inputs: tuple[Tensor, ...], fast: bool = False
) -> Launch | None:
    if not (size := output.numel()):
        return None
    checks.fits_kernels(INPUT, output)
    width = output.shape[-1] if output.dim() else 1
    tensors, strides = zip(*(layout.as_rows(tensor, size // width, width) for tensor in inputs), strict=True)
    aligned = layout.aligned(device, *tensors, output)
    dtypes = DTYPE_NAMES[inputs[0].dtype], DTYPE_NAMES[output.dtype]
    problem = Problem(*dtypes, capacity_for(width, device.target), aligned, fast)
    chosen = plan(kernel, problem, device, (size // width, width))
    return launch_over_rows(chosen, output, (*tensors, output), sum(strides, ()), layout.cpu_workers(device, output))


def run(device: Device, y: Tensor, input: Tensor, dtype: torch.dtype, fast: bool) -> Launch | None:
    return _launch(FORWARD, device, y, (input,), fast)


def _allocate_backward(grad: Tensor, output: Tensor, dtype: torch.dtype) -> Tensor:
    checks.has_dtype("grad", grad, (output.dtype,))
    checks.has_shape("grad", grad, output.shape)
    checks.is_beside("grad", grad, output)
    return _allocate(output, dtype)


def _run_backward(device: Device, dx: Tensor, grad: Tensor, output: Tensor, dtype: torch.dtype) -> Launch | None:
    return _launch(BACKWARD, device, dx, (grad, output))


def small_rows(call: Named, make: Maker) -> Named:
    """The tensors of the result's shape. Their width chooses the program, up to the widest that there is."""
    *leading, width = (call["input"] if "input" in call else call["output"]).shape or [1]
    width = make.capped(width, _WIDE_ROW)
    shape = (*make.rows(leading, width), width)
    fills = {"input": None, "grad": None, "output": lambda shape: make.normal(shape).softmax(-1)}
    return {name: make.tensor(torch.atleast_1d(call[name]), shape, fills[name]) for name in fills if name in call}


_FAMILY = Family("softmax", small_rows, lambda call, device: _FAST_SLACK if call.get("fast") else 0.0)

forward_op = define(
    "softmax(Tensor input, ScalarType dtype, bool fast) -> Tensor", _allocate, run, reference.forward, _FAMILY
)
backward_op = define(
    "softmax_backward(Tensor grad, Tensor output, ScalarType dtype) -> Tensor",
    _allocate_backward,
    _run_backward,
    reference.backward,
    _FAMILY,
)


class Softmax(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, dtype: torch.dtype, fast: bool) -> Tensor:
        output = forward_op(input, dtype, fast)
        ctx.save_for_backward(output)
        ctx.input_dtype = input.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients_for(ctx, first_derivative(backward_op, grad, ctx.saved_tensors[0], ctx.input_dtype))


differentiate_with(Softmax.apply, forward_op)
