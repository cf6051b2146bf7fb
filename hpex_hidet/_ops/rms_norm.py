"""RMSNorm over the last axis. Its statistics are each row's 1 / rms, which Gaudi's operators hand to their caller."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.rms_norm.schedule import BACKWARD, FORWARD, Problem
from _hpex_kernels.row_schedule import CudaRows
from hpex_hidet._ops import checks, fallback, layout
from hpex_hidet._ops.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._ops.op import Launch, define, differentiate_with
from hpex_hidet._reference import rms_norm as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.occupancy import resident_blocks
from hpex_hidet._runtime.plans import plan

INPUT, WEIGHT = "input (data_in)", "weight (gamma)"  # torch's name and Gaudi's


def _check(input: Tensor, weight: Tensor | None) -> None:
    checks.has_rows(INPUT, input)
    if weight is not None:
        checks.has_dtype(WEIGHT, weight)
        checks.has_shape(WEIGHT, weight, (input.shape[-1],))
        checks.is_beside(WEIGHT, weight, input)


def _problem(device: Device, x: Tensor, weight: Tensor | None, output: Tensor, r: Tensor | None) -> Problem:
    weight_dtype = None if weight is None else DTYPE_NAMES[weight.dtype]
    aligned = layout.aligned(device, x, weight, output)
    return Problem(DTYPE_NAMES[x.dtype], weight_dtype, DTYPE_NAMES[output.dtype], x.shape[-1], aligned, r is not None)


def _allocate(input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    _check(input, weight)
    return torch.empty_like(input, dtype=dtype, memory_format=torch.contiguous_format)


def _run(
    device: Device,
    y: Tensor,
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    r: Tensor | None = None,
) -> Launch | None:
    if not (size := y.numel()):
        return None
    checks.fits_kernels(INPUT, input)
    width = y.shape[-1]
    x, x_rows = layout.as_rows(input, size // width, width)
    weight = None if weight is None else weight.contiguous()
    scalars = size // width, layout.cpu_workers(device, y), *x_rows, eps
    return Launch(
        plan(FORWARD, _problem(device, x, weight, y, r), device, (size // width,)), (x, weight, y, r), scalars
    )


def _allocate_with_statistics(
    input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    y = _allocate(input, weight, eps, dtype)
    return y, y.new_empty((*y.shape[:-1], 1), dtype=torch.promote_types(dtype, torch.float32))


def _run_with_statistics(
    device: Device, outputs: tuple[Tensor, Tensor], input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype
) -> None:
    y, r = outputs
    if launch := _run(device, y, input, weight, eps, dtype, r):
        launch.start()
    else:
        r.fill_(torch.nan)  # the mean of no elements


def _allocate_backward(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, Tensor]:
    _check(input, weight)
    checks.has_dtype("grad", grad)
    checks.has_shape("grad", grad, input.shape)
    checks.is_beside("grad", grad, input)
    return input.new_empty(input.shape), input.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def _run_backward(
    device: Device,
    outputs: tuple[Tensor, Tensor],
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    eps: float,
    r: Tensor | None = None,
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
    chosen = plan(BACKWARD, _problem(device, x, weight, grad, r), device, (rows,))
    if isinstance(chosen.schedule, CudaRows):  # a block that had to wait for room would run its whole share alone
        workers = min(chosen.schedule.resident, resident_blocks(chosen.build)) * device.processors()
    else:
        workers = layout.cpu_workers(device, dx)
    workers = min(workers, ceil_div(rows, chosen.schedule.rows))
    levels = 2 if device.target.is_cpu else 1  # a thread has so many rows that it sums them in segments
    partials = None if weight is None else x.new_empty((levels, workers, width), dtype=torch.float32)
    chosen.launch((grad, x, weight, r, dx, dweight, partials), (rows, workers, *grad_rows, *x_rows, eps))


def _allocate_from_statistics(grad: Tensor, input: Tensor, weight: Tensor | None, r: Tensor) -> tuple[Tensor, Tensor]:
    outputs = _allocate_backward(grad, input, weight, 0.0)
    checks.has_dtype("inverse_rms", r)
    checks.has_shape("inverse_rms", r, (*input.shape[:-1], 1))
    checks.is_beside("inverse_rms", r, input)
    return outputs


def _run_from_statistics(
    device: Device, outputs: tuple[Tensor, Tensor], grad: Tensor, input: Tensor, weight: Tensor | None, r: Tensor
) -> None:
    _run_backward(device, outputs, grad, input, weight, 0.0, r.float().contiguous())


def _suits_torch(input: Tensor, weight: Tensor | None, dtype: torch.dtype) -> bool:
    """Its fused kernel takes one dtype."""
    return input.numel() > 0 and {input.dtype, input.dtype if weight is None else weight.dtype} == {dtype}


def _in_torch(input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    if not _suits_torch(input, weight, dtype):
        return reference.forward(input, weight, eps, dtype)
    return torch.rms_norm(input, input.shape[-1:], weight, eps)


def _backward_in_torch(grad: Tensor, input: Tensor, weight: Tensor | None, eps: float) -> tuple[Tensor, ...]:
    if weight is None or not _suits_torch(input, weight, grad.dtype):
        return reference.backward(grad, input, weight, eps)
    return fallback.gradients_of(partial(_in_torch, eps=eps, dtype=grad.dtype), (input, weight), grad)


def _small_call(call: Named, make: Maker) -> Named:
    *leading, width = call["input"].shape
    rows = make.rows(leading, width)
    small: Named = {name: make.tensor(call[name], (*rows, width)) for name in ("input", "grad") if name in call}
    small["weight"] = make.tensor(call["weight"], [width])
    if "inverse_rms" in call:
        return small | {"inverse_rms": make.tensor(call["inverse_rms"], (*rows, 1), make.between(0.5, 1.5))}
    return small | {"eps": 0.01}


_FAMILY = Family("rms_norm", _small_call)

forward_op = define(
    "rms_norm(Tensor input, Tensor? weight, float eps, ScalarType dtype) -> Tensor",
    _allocate,
    _run,
    reference.forward,
    _FAMILY,
    stock=_in_torch,
)
backward_op = define(
    "rms_norm_backward(Tensor grad, Tensor input, Tensor? weight, float eps) -> (Tensor, Tensor)",
    _allocate_backward,
    _run_backward,
    reference.backward,
    _FAMILY,
    stock=_backward_in_torch,
)
statistics_op = define(
    "rms_norm_with_statistics(Tensor input, Tensor? weight, float eps, ScalarType dtype) -> (Tensor, Tensor)",
    _allocate_with_statistics,
    _run_with_statistics,
    reference.with_statistics,
    _FAMILY,
)
backward_from_statistics_op = define(
    "rms_norm_backward_from_statistics(Tensor grad, Tensor input, Tensor? weight, Tensor inverse_rms)"
    " -> (Tensor, Tensor)",
    _allocate_from_statistics,
    _run_from_statistics,
    reference.backward_from_statistics,
    _FAMILY,
)


class RmsNorm(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.eps = eps
        return forward_op(input, weight, eps, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        dx, dweight = first_derivative(backward_op, grad, input, weight, ctx.eps)
        return gradients_for(ctx, dx, None if weight is None else dweight)


class _RmsNormWithStatistics(RmsNorm):
    """Backward computes the statistics again, so a caller may do as it likes with them."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Any:
        ctx.save_for_backward(input, weight)
        ctx.eps = eps
        y, r = statistics_op(input, weight, eps, dtype)
        ctx.mark_non_differentiable(r)
        return y, r


differentiate_with(RmsNorm.apply, forward_op)
differentiate_with(_RmsNormWithStatistics.apply, statistics_op)
