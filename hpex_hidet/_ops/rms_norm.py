"""RMSNorm over the last axis."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.rms_norm.schedule import BACKWARD, FORWARD, Problem
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.op import Launch, define, differentiate_with
from hpex_hidet._reference import rms_norm as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

INPUT, WEIGHT = "input (data_in)", "weight (gamma)"  # torch's name and Gaudi's
_BLOCKS_PER_MULTIPROCESSOR = 4  # in backward, where each block leaves one partial sum of the weight's gradient


def _check(input: Tensor, weight: Tensor | None) -> None:
    checks.has_rows(INPUT, input)
    if weight is not None:
        checks.has_dtype(WEIGHT, weight)
        checks.has_shape(WEIGHT, weight, (input.shape[-1],))
        checks.is_beside(WEIGHT, weight, input)


def _problem(device: Device, x: Tensor, weight: Tensor | None, output: Tensor) -> Problem:
    weight_dtype = None if weight is None else DTYPE_NAMES[weight.dtype]
    aligned = layout.aligned(device, x, weight, output)
    return Problem(DTYPE_NAMES[x.dtype], weight_dtype, DTYPE_NAMES[output.dtype], x.shape[-1], aligned)


def _allocate(input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    _check(input, weight)
    return torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)


def _run(
    device: Device, y: Tensor, input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype
) -> Launch | None:
    if not (size := y.numel()):
        return None
    checks.fits_kernels(INPUT, input)
    width = y.shape[-1]
    x, x_rows = layout.as_rows(input, size // width, width)
    weight = None if weight is None else weight.contiguous()
    scalars = size // width, layout.cpu_workers(device, y), *x_rows, eps
    return Launch(plan(FORWARD, _problem(device, x, weight, y), device), (x, weight, y), scalars)


def _allocate_backward(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    _check(input, weight)
    checks.has_dtype("grad", grad)
    checks.has_shape("grad", grad, input.shape)
    checks.is_beside("grad", grad, input)
    return input.new_empty(input.shape), input.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def _run_backward(
    device: Device, outputs: tuple[Tensor, Tensor], grad: Tensor, input: Tensor, weight: Tensor | None, eps: float
) -> None:
    dx, dweight = outputs
    if not dx.numel():
        dweight.zero_()
        return
    checks.fits_kernels(INPUT, input)
    width = dx.shape[-1]
    rows = dx.numel() // width
    (grad, grad_rows), (x, x_rows) = layout.as_rows(grad, rows, width), layout.as_rows(input, rows, width)
    weight = None if weight is None else weight.contiguous()
    chosen = plan(BACKWARD, _problem(device, x, weight, grad), device)
    workers = (
        layout.cpu_workers(device, dx) if device.target.is_cpu else _BLOCKS_PER_MULTIPROCESSOR * device.processors()
    )
    workers = min(workers, ceil_div(rows, chosen.schedule.rows))
    levels = 2 if device.target.is_cpu else 1  # a thread has so many rows that it sums them in segments
    partials = None if weight is None else x.new_empty((levels, workers, width), dtype=torch.float32)
    chosen.launch((grad, x, weight, dx, dweight, partials), (rows, workers, *grad_rows, *x_rows, eps))


forward_op = define(
    "rms_norm(Tensor input, Tensor? weight, float eps, ScalarType dtype) -> Tensor", _allocate, _run, reference.forward
)
backward_op = define(
    "rms_norm_backward(Tensor grad, Tensor input, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _allocate_backward,
    _run_backward,
    reference.backward,
)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.eps = eps
        return forward_op(input, weight, eps, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        dx, dweight = first_derivative(backward_op, grad, input, weight, ctx.eps)
        return gradients_for(ctx, dx, None if weight is None else dweight)


differentiate_with(RmsNorm.apply, forward_op)
