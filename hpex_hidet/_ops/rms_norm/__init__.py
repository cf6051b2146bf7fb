"""RMSNorm over the last axis. Its statistics are each row's 1 / rms, which Gaudi's operators hand to their caller."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.rms_norm.schedule import BACKWARD, FORWARD, Problem
from _hpex_kernels.row_schedule import CudaRows
from hpex_hidet._ops._core import checks, fallback, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.rms_norm import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.occupancy import resident_blocks
from hpex_hidet._runtime.plans import plan

INPUT, WEIGHT = "input (data_in)", "weight (gamma)"  # torch's name and Gaudi's


class Forward(Arguments):
    input: Tensor
    weight: Tensor | None
    eps: float
    dtype: torch.dtype


class _Differentiated(Arguments):
    grad: Tensor
    input: Tensor
    weight: Tensor | None


class Backward(_Differentiated):
    eps: float


class BackwardFromStatistics(_Differentiated):
    inverse_rms: Tensor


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


def _allocate(call: Forward) -> Tensor:
    _check(call.input, call.weight)
    return torch.empty_like(call.input, dtype=call.dtype, memory_format=torch.contiguous_format)


def _run(device: Device, y: Tensor, call: Forward, r: Tensor | None = None) -> Repeat | None:
    if not y.numel():
        return None
    checks.fits_kernels(INPUT, call.input)
    rows, weight = y.numel() // y.shape[-1], None if call.weight is None else call.weight.contiguous()
    (x, x_rows), workers = layout.as_rows(call.input, rows, y.shape[-1]), layout.cpu_workers(device, y)
    chosen = plan(FORWARD, _problem(device, x, weight, y, r), device, (rows,))
    return Repeat(
        chosen.launch(x=x, weight=weight, y=y, statistics=r, rows=rows, workers=workers, x_rows=x_rows, eps=call.eps)
    )


def _allocate_with_statistics(call: Forward) -> tuple[Tensor, Tensor]:
    y = _allocate(call)
    return y, y.new_empty((*y.shape[:-1], 1), dtype=torch.promote_types(call.dtype, torch.float32))


def _run_with_statistics(device: Device, outputs: tuple[Tensor, Tensor], call: Forward) -> Repeat | None:
    y, r = outputs
    if not y.numel():
        r.fill_(torch.nan)  # the mean of no elements
    return _run(device, y, call, r)


def _allocate_backward(call: _Differentiated) -> tuple[Tensor, Tensor]:
    input, weight = call.input, call.weight
    _check(input, weight)
    _check_beside("grad", call.grad, input, input.shape)
    if isinstance(call, BackwardFromStatistics):
        _check_beside("inverse_rms", call.inverse_rms, input, (*input.shape[:-1], 1))
    return input.new_empty(input.shape), input.new_empty(0) if weight is None else weight.new_empty(weight.shape)


def _check_beside(name: str, tensor: Tensor, input: Tensor, shape: tuple[int, ...]) -> None:
    checks.has_dtype(name, tensor)
    checks.has_shape(name, tensor, shape)
    checks.is_beside(name, tensor, input)


def _run_backward(device: Device, outputs: tuple[Tensor, Tensor], call: Backward | BackwardFromStatistics) -> None:
    dx, dweight = outputs
    if not dx.numel():
        dweight.zero_()
        return
    checks.fits_kernels(INPUT, call.input)
    r, eps = (None, call.eps) if isinstance(call, Backward) else (call.inverse_rms.float().contiguous(), 0.0)
    rows, width = dx.numel() // dx.shape[-1], dx.shape[-1]
    (grad, grad_rows), (x, x_rows) = layout.as_rows(call.grad, rows, width), layout.as_rows(call.input, rows, width)
    weight = None if call.weight is None else call.weight.contiguous()
    chosen = plan(BACKWARD, _problem(device, x, weight, grad, r), device, (rows,))
    if isinstance(chosen.schedule, CudaRows):  # a block that had to wait for room would run its whole share alone
        workers = min(chosen.schedule.resident, resident_blocks(chosen.build)) * device.processors()
    else:
        workers = layout.cpu_workers(device, dx)
    workers = min(workers, ceil_div(rows, chosen.schedule.rows))
    levels = 2 if device.target.is_cpu else 1  # a thread has so many rows that it sums them in segments
    partials = None if weight is None else x.new_empty((levels, workers, width), dtype=torch.float32)
    tensors = dict(grad=grad, x=x, weight=weight, statistics=r, dx=dx, dweight=dweight, partials=partials)
    chosen.launch(**tensors, rows=rows, workers=workers, grad_rows=grad_rows, x_rows=x_rows, eps=eps)


def _suits_torch(input: Tensor, weight: Tensor | None, dtype: torch.dtype) -> bool:
    """Its fused kernel takes one dtype."""
    return input.numel() > 0 and {input.dtype, input.dtype if weight is None else weight.dtype} == {dtype}


def _in_torch(input: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    if not _suits_torch(input, weight, dtype):
        return reference.forward(input, weight, eps, dtype)
    return torch.rms_norm(input, input.shape[-1:], weight, eps)


def _backward_in_torch(call: Backward) -> tuple[Tensor, ...]:
    grad, input, weight, eps = call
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

forward_op = Op("rms_norm", Forward, _allocate, _run, reference.forward, _FAMILY, lambda call: _in_torch(*call))
backward_op = Op(
    "rms_norm_backward", Backward, _allocate_backward, _run_backward, reference.backward, _FAMILY, _backward_in_torch
)
statistics_op = Op(
    "rms_norm_with_statistics",
    Forward,
    _allocate_with_statistics,
    _run_with_statistics,
    reference.with_statistics,
    _FAMILY,
)
backward_from_statistics_op = Op(
    "rms_norm_backward_from_statistics",
    BackwardFromStatistics,
    _allocate_backward,
    _run_backward,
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


forward_op.differentiate_with(RmsNorm.apply)
statistics_op.differentiate_with(_RmsNormWithStatistics.apply)
