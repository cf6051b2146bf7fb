"""Softmax over the last axis."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.row_schedule import CudaRows
from _hpex_kernels.softmax.schedule import BACKWARD, FORWARD, Problem, capacity_for
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named, without_broadcast
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.softmax import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.occupancy import resident_blocks
from hpex_hidet._runtime.plans import Plan, plan

INPUT = "input (inp)"  # torch's name and Gaudi's
_WIDE_ROW = 40_000
_FAST_SLACK = 0.01
_LEAST_PART = 4096  # columns, of a row that blocks share


class Forward(Arguments):
    input: Tensor
    dtype: torch.dtype
    fast: bool


class Backward(Arguments):
    grad: Tensor
    output: Tensor
    dtype: torch.dtype


def _new_like(input: Tensor, dtype: torch.dtype) -> Tensor:
    checks.has_dtype(INPUT, input)
    return torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)


def _blocks_per_row(chosen: Plan[CudaRows], rows: int, width: int) -> int:
    """Rows that would leave multiprocessors idle are shared among one wave of blocks."""
    schedule, processors = chosen.schedule, chosen.device.processors()
    if schedule.held or rows >= processors:  # a held row is too short to repay a second launch
        return 1
    wave = min(schedule.resident, resident_blocks(chosen.build, stage=-1)) * processors
    return min(wave // rows, ceil_div(width, _LEAST_PART), schedule.threads)  # a thread reads one block's sums


def launch_over_rows(chosen: Plan[Any], output: Tensor, threads: int, **named: Any) -> Repeat:
    """For every softmax kernel. Its workers are `threads` on the CPU, and on CUDA each row's blocks."""
    width = output.shape[-1] if output.dim() else 1
    rows, workers, partials = output.numel() // width, threads, None
    if not chosen.device.target.is_cpu and (workers := _blocks_per_row(chosen, rows, width)) > 1:
        partials = output.new_empty((rows, workers, 2), dtype=torch.float32)
    return Repeat(chosen.launch(**named, partials=partials, rows=rows, width=width, workers=workers), partials)


def readable_rows(**inputs: Tensor) -> tuple[dict[str, Tensor], dict[str, tuple[int, ...]]]:
    """Tensors of one shape that has elements, as a kernel can read them, and their `Rows`, by their parameters."""
    tensors, layouts = {}, {}
    for name, tensor in inputs.items():
        width = tensor.shape[-1] if tensor.dim() else 1
        tensors[name], layouts[f"{name}_rows"] = layout.as_rows(tensor, tensor.numel() // width, width)
    return tensors, layouts


def _launch(kernel: Any, device: Device, output: Tensor, fast: bool, **inputs: Tensor) -> Repeat | None:
    if not output.numel():
        return None
    checks.fits_kernels(INPUT, output)
    width, (tensors, layouts) = output.shape[-1] if output.dim() else 1, readable_rows(**inputs)
    aligned = layout.aligned(device, *tensors.values(), output)
    dtypes = DTYPE_NAMES[next(iter(inputs.values())).dtype], DTYPE_NAMES[output.dtype]
    problem = Problem(*dtypes, capacity_for(width, device.target), aligned, fast)
    chosen = plan(kernel, problem, device, (output.numel() // width, width))
    tensors["dx" if kernel is BACKWARD else "y"] = output
    return launch_over_rows(chosen, output, layout.cpu_workers(device, output), **tensors, **layouts)


def _allocate(call: Forward) -> Tensor:
    return _new_like(call.input, call.dtype)


def run(device: Device, y: Tensor, call: Forward) -> Repeat | None:
    return _launch(FORWARD, device, y, call.fast, x=call.input)


def _allocate_backward(call: Backward) -> Tensor:
    checks.is_gradient_of(call.grad, call.output)
    return _new_like(call.output, call.dtype)


def _run_backward(device: Device, dx: Tensor, call: Backward) -> Repeat | None:
    return _launch(BACKWARD, device, dx, False, grad=call.grad, y=call.output)


def small_rows(call: Named, make: Maker) -> Named:
    """The tensors of the result's shape. Their width chooses the program, up to the widest that there is."""
    *leading, width = (call["input"] if "input" in call else call["output"]).shape or [1]
    width = make.capped(width, _WIDE_ROW)
    shape = (*make.rows(leading, width), width)
    fills = {"input": None, "grad": None, "output": lambda shape: make.normal(shape).softmax(-1)}
    return {name: make.tensor(torch.atleast_1d(call[name]), shape, fills[name]) for name in fills if name in call}


def with_probabilities(call: Named) -> Named:
    if "output" in call:
        without_broadcast(call["output"]).copy_(without_broadcast(call["output"]).softmax(-1))
    return {}


def _slack(call: Named, device: Device) -> float:
    return _FAST_SLACK if call.get("fast") else 0.0


_FAMILY = Family("softmax", small_rows, _slack, flags=["fast"], made_valid=with_probabilities)

forward_op = Op("softmax", Forward, _allocate, run, reference.forward, _FAMILY)
backward_op = Op("softmax_backward", Backward, _allocate_backward, _run_backward, reference.backward, _FAMILY)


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


forward_op.differentiate_with(Softmax.apply)
