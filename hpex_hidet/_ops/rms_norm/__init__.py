"""RMSNorm over the last axis. These calls are differentiable, and each result has the `dtype` that is asked for:

    forward_op(input, weight, eps, dtype) -> y
    statistics_op(input, weight, eps, dtype) -> (y, 1 / rms), for Gaudi's operators
    general(input, weight, bias, eps, dtype, offset=0.0) -> y
    general.with_residual(input, residual, weight, bias, eps, dtype, offset=0.0) -> (y, input + residual)

`weight` and `bias` may be None, and each tensor may have any float dtype. The gain is `weight + offset` in float32, so
Gemma's offset is 1.0. `general` with no bias and no offset runs the programs of `forward_op`.
`_ops.layer_norm.general` has the same two calls.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks, fallback
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.family import Family
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.rms_norm import launches, reference
from hpex_hidet._ops.rms_norm.norm import Norm
from hpex_hidet._runtime.device import Device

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
    launches.check_beside(WEIGHT, weight, input, (input.shape[-1],))


def _allocate(call: Forward) -> Tensor:
    _check(call.input, call.weight)
    return torch.empty_like(call.input, dtype=call.dtype, memory_format=torch.contiguous_format)


def _run(device: Device, y: Tensor, call: Forward, r: Tensor | None = None) -> Repeat | None:
    checks.fits_kernels(INPUT, call.input)
    return launches.forward(device, y, call.input, call.weight, call.eps, statistics=r)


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
    launches.check_beside("grad", call.grad, input, input.shape)
    if isinstance(call, BackwardFromStatistics):
        launches.check_beside("inverse_rms", call.inverse_rms, input, (*input.shape[:-1], 1))
    return input.new_empty(input.shape), launches.gradient_for(weight, input)


def _run_backward(device: Device, outputs: tuple[Tensor, Tensor], call: Backward | BackwardFromStatistics) -> None:
    checks.fits_kernels(INPUT, call.input)
    r, eps = (None, call.eps) if isinstance(call, Backward) else (call.inverse_rms.float().contiguous(), 0.0)
    launches.backward(device, *outputs, call.grad, call.input, call.weight, eps, statistics=r)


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


_FAMILY = Family("rms_norm", launches.small_call)

general = Norm("rms_norm_general", _FAMILY, centered=False)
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
