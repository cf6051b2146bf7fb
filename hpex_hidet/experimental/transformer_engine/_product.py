"""`Linear`'s three products in FP8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hpex_hidet._ops._core.autograd import Function
from hpex_hidet._ops.fp8_cast import Fitted, fitted_cast
from hpex_hidet._ops.fp8_gemm import fp8_gemm
from hpex_hidet.experimental.transformer_engine._context import dtypes_of
from hpex_hidet.experimental.transformer_engine._gradients import cast_gradient
from hpex_hidet.experimental.transformer_engine._scaler import Scaler, Step
from hpex_hidet.experimental.transformer_engine._state import Slots
from hpex_hidet.experimental.transformer_engine.recipe import Format

SLOTS = Slots(forward=2, backward=1)
INPUT, WEIGHT, _GRADIENT = 0, 1, SLOTS.of("bwd").start


def _backward_slot(slot: int, format: Format) -> int:
    return slot + SLOTS.forward if format is Format.HYBRID else slot


class Operand(NamedTuple):
    """The input or the weight in FP8."""

    forward: Fitted
    backward: Fitted | None
    amax: Tensor
    scales: Tensor
    """All those of the step that cast it."""
    format: Format

    @staticmethod
    def of(tensor: Tensor, slot: int, scales: Tensor, step: Step, for_backward: bool) -> "Operand":
        format = step.recipe.fp8_format
        twin = scales[_backward_slot(slot, format)] if for_backward and format is Format.HYBRID else None
        copies, amax = fitted_cast(tensor, dtypes_of(format)[0], scales[slot], step.margin, twin)
        return Operand(copies[0], copies[-1] if for_backward else None, amax, scales, format)

    def to_save(self, original: Tensor, keeps_precision: bool) -> tuple[Tensor, Tensor | None]:
        """Backward's copy and the inverse of its scale, or else the original."""
        return (original, None) if keeps_precision or self.backward is None else self.backward


class Call(NamedTuple):
    scaler: Scaler
    step: Step
    input: Operand
    weight: Operand
    dtype: torch.dtype


def _for_backward(saved: Tensor, inverse: Tensor | None, slot: int, scales: Tensor, step: Step) -> Fitted:
    """The copy is made now if the original was saved."""
    if inverse is not None:
        return Fitted(saved, inverse)
    format = step.recipe.fp8_format
    return fitted_cast(saved, dtypes_of(format)[1], scales[_backward_slot(slot, format)], step.margin)[0][0]


class Product(Function):
    """`x @ weight.T + bias`, for a matrix x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        scaler, step, x8, weight8, dtype = call
        keeps_output, keeps_dx, keeps_dw = step.recipe.override_linear_precision
        if any(needs := ctx.needs_input_grad):
            saved_x = x8.to_save(x, keeps_dw) if needs[1] else (None, None)
            saved_weight = weight8.to_save(weight, keeps_dx) if needs[0] else (None, None)
            ctx.save_for_backward(*saved_x, *saved_weight)
            ctx.scaler, ctx.step, ctx.weight_scales = scaler, step, weight8.scales
            ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        if keeps_output:
            return linear(x, weight, bias)
        left, right = x8.forward, weight8.forward
        return fp8_gemm(left.copy, right.copy.T, left.inverse, right.inverse, bias, out_dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, x_inverse, weight, weight_inverse = ctx.saved_tensors
        step, (x_dtype, weight_dtype, bias_dtype) = ctx.step, ctx.dtypes
        _, keeps_dx, keeps_dw = step.recipe.override_linear_precision
        (grad8, grad_inverse), amax = cast_gradient(grad, step, _GRADIENT)
        if step.measuring.is_on:
            ctx.scaler.record(step, "BWD", [amax])

        dx = dw = None
        if weight is not None and keeps_dx:
            dx = grad @ weight.to(grad.dtype)
        elif weight is not None:
            weight8, inverse = _for_backward(weight, weight_inverse, WEIGHT, ctx.weight_scales, step)
            dx = fp8_gemm(grad8, weight8, grad_inverse, inverse, out_dtype=x_dtype)
        if x is not None and keeps_dw:
            dw = grad.T @ x.to(grad.dtype)
        elif x is not None:
            x8, inverse = _for_backward(x, x_inverse, INPUT, step.scales, step)
            dw = fp8_gemm(grad8.T, x8, grad_inverse, inverse, out_dtype=weight_dtype)
        return dx, dw, grad.sum(0, dtype=bias_dtype) if ctx.needs_input_grad[2] else None, None
