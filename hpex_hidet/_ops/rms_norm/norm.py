"""A norm in full: with a bias, an offset to its weight and a residual. RMSNorm and LayerNorm each declare one."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.family import Family
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.rms_norm import launches, reference
from hpex_hidet._runtime.device import Device


class Forward(Arguments):
    input: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    dtype: torch.dtype
    offset: float


class WithResidual(Arguments):
    input: Tensor
    residual: Tensor
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    dtype: torch.dtype
    offset: float


class Backward(Arguments):
    grad: Tensor
    sum_grad: Tensor | None
    """The gradient of `input + residual`, where that was a result too."""
    input: Tensor
    """What was normalized."""
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    offset: float


def _check(call: Forward | WithResidual | Backward) -> None:
    checks.has_rows("input", input := call.input)
    launches.check_beside("weight", call.weight, input, (input.shape[-1],))
    launches.check_beside("bias", call.bias, input, (input.shape[-1],))


def _allocate(call: Forward | WithResidual) -> Tensor:
    _check(call)
    return call.input.new_empty(call.input.shape, dtype=call.dtype)


def _allocate_with_sum(call: WithResidual) -> tuple[Tensor, Tensor]:
    y = _allocate(call)
    launches.check_beside("residual", call.residual, y, y.shape)
    return y, torch.empty_like(y, dtype=torch.promote_types(call.input.dtype, call.residual.dtype))


def _allocate_backward(call: Backward) -> tuple[Tensor, Tensor, Tensor]:
    _check(call)
    launches.check_beside("grad", call.grad, input := call.input, input.shape)
    if call.sum_grad is not None:
        checks.is_gradient_of(call.sum_grad, input)
    dweight, dbias = (launches.gradient_for(parameter, input) for parameter in (call.weight, call.bias))
    return input.new_empty(input.shape), dweight, dbias


def _run(centered: bool, device: Device, outputs: Any, call: Forward | WithResidual) -> Repeat | None:
    checks.fits_kernels("input", call.input)
    y, summed, residual = (*outputs, call.residual) if isinstance(call, WithResidual) else (outputs, None, None)
    tensors: dict[str, Any] = dict(bias=call.bias, residual=residual, summed=summed)
    return launches.forward(
        device, y, call.input, call.weight, call.eps, **tensors, centered=centered, offset=call.offset
    )


def _run_backward(centered: bool, device: Device, outputs: tuple[Tensor, Tensor, Tensor], call: Backward) -> None:
    checks.fits_kernels("input", call.input)
    dx, dweight, dbias = outputs
    extras: dict[str, Any] = dict(
        dbias=None if call.bias is None else dbias, residual=call.sum_grad, offset=call.offset
    )
    launches.backward(device, dx, dweight, call.grad, call.input, call.weight, call.eps, **extras, centered=centered)


class Norm:
    """Making one registers the ops `<name>`, `<name>_with_residual` and `<name>_backward`."""

    def __init__(self, name: str, family: Family, centered: bool) -> None:
        def declare(suffix: str, arguments: Any, allocate: Any, run: Any, plain: Any) -> Op[Any]:
            return Op(name + suffix, arguments, allocate, partial(run, centered), partial(plain, centered), family)

        self.forward_op = declare("", Forward, _allocate, _run, reference.general)
        self.residual_op = declare("_with_residual", WithResidual, _allocate_with_sum, _run, reference.with_residual)
        self.backward_op = declare("_backward", Backward, _allocate_backward, _run_backward, reference.general_backward)
        _differentiate(self.forward_op, self.residual_op, self.backward_op)

    def __call__(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        dtype: torch.dtype,
        offset: float = 0.0,
    ) -> Tensor:
        return self.forward_op(input, weight, bias, eps, dtype, offset)

    def with_residual(
        self,
        input: Tensor,
        residual: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        eps: float,
        dtype: torch.dtype,
        offset: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        """The norm of `input + residual`, and that sum, whose dtype and rounding are those of torch's addition."""
        return self.residual_op(input, residual, weight, bias, eps, dtype, offset)


def _differentiate(forward_op: Op[Forward], residual_op: Op[WithResidual], backward_op: Op[Backward]) -> None:
    def gradients(ctx: Any, grad: Tensor, sum_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        input, weight, bias = ctx.saved_tensors
        dx, dweight, dbias = first_derivative(backward_op, grad, sum_grad, input, weight, bias, *ctx.settings)
        return dx, None if weight is None else dweight, None if bias is None else dbias

    class Normalize(Function):
        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> Tensor:
            *tensors, eps, _, offset = arguments
            ctx.save_for_backward(*tensors)
            ctx.settings = eps, offset
            return forward_op(*arguments)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            return gradients_for(ctx, *gradients(ctx, grad, None))

    class AddAndNormalize(Function):
        """It keeps the sum, and neither term."""

        @staticmethod
        def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
            _, _, weight, bias, eps, _, offset = arguments
            y, summed = residual_op(*arguments)
            ctx.save_for_backward(summed, weight, bias)
            ctx.set_materialize_grads(False)
            ctx.settings = eps, offset
            return y, summed

        @staticmethod
        def backward(ctx: Any, grad: Tensor | None, sum_grad: Tensor | None) -> tuple[Tensor | None, ...]:
            dx, *of_parameters = [sum_grad] if grad is None else gradients(ctx, grad, sum_grad)
            return gradients_for(ctx, dx, dx, *of_parameters)

    forward_op.differentiate_with(Normalize.apply)
    residual_op.differentiate_with(AddAndNormalize.apply)
