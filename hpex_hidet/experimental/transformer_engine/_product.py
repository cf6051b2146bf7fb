"""`Linear`'s three products in FP8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from hpex_hidet._ops._core.autograd import Function
from hpex_hidet._ops.fp8_cast import Copy, cast
from hpex_hidet._ops.fp8_gemm import fp8_gemm
from hpex_hidet.experimental.transformer_engine._context import dtypes_of
from hpex_hidet.experimental.transformer_engine._gradients import cast_gradient
from hpex_hidet.experimental.transformer_engine._scaler import Scaler, Step
from hpex_hidet.experimental.transformer_engine._state import Slots
from hpex_hidet.experimental.transformer_engine.recipe import Format

SLOTS = Slots(forward=2, backward=1)
INPUT, WEIGHT, _GRADIENT = 0, 1, SLOTS.of("bwd").start
_SCALE, _INVERSE = 0, 1


def _backward_slot(slot: int, format: Format) -> int:
    return slot + SLOTS.forward if format is Format.HYBRID else slot


class Operand(NamedTuple):
    """The input or the weight in FP8."""

    forward: Tensor
    backward: Tensor | None
    amax: Tensor
    scales: Tensor
    """All those of the step that cast it."""
    format: Format

    @staticmethod
    def of(tensor: Tensor, slot: int, scales: Tensor, format: Format, for_backward: bool, amax: bool) -> "Operand":
        forward_dtype, backward_dtype = dtypes_of(format)
        twin = None
        if for_backward and format is Format.HYBRID:
            twin = Copy(backward_dtype, scales[_SCALE, _backward_slot(slot, format)])
        casts = cast(tensor, Copy(forward_dtype, scales[_SCALE, slot]), twin, amax)
        backward = casts.second if twin else casts.first if for_backward else None
        return Operand(casts.first, backward, casts.amax, scales, format)


class Call(NamedTuple):
    scaler: Scaler
    step: Step
    input: Operand
    weight: Operand
    dtype: torch.dtype


def _for_backward(saved: Tensor, slot: int, scales: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """The copy in backward's format, which is made now if the original was saved, and the inverse of its scale."""
    slot, dtype = _backward_slot(slot, format), dtypes_of(format)[1]
    copy = saved if saved.dtype is dtype else cast(saved, Copy(dtype, scales[_SCALE, slot])).first
    return copy, scales[_INVERSE, slot]


class Product(Function):
    """`x @ weight.T + bias`, for a matrix x."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, call: Call) -> Tensor:
        scaler, step, x8, weight8, dtype = call
        keeps_output, keeps_dx, keeps_dw = step.recipe.override_linear_precision
        if any(needs := ctx.needs_input_grad):
            saved_x = x if keeps_dw or x8.backward is None else x8.backward
            saved_weight = weight if keeps_dx or weight8.backward is None else weight8.backward
            ctx.save_for_backward(saved_x if needs[1] else None, saved_weight if needs[0] else None)
            ctx.scaler, ctx.step, ctx.weight_scales = scaler, step, weight8.scales
            ctx.dtypes = x.dtype, weight.dtype, None if bias is None else bias.dtype
        if keeps_output:
            return linear(x, weight, bias)
        inverses = x8.scales[_INVERSE, INPUT], weight8.scales[_INVERSE, WEIGHT]
        return fp8_gemm(x8.forward, weight8.forward.T, *inverses, bias, out_dtype=dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), step, (x_dtype, weight_dtype, bias_dtype) = ctx.saved_tensors, ctx.step, ctx.dtypes
        format, (_, keeps_dx, keeps_dw) = step.recipe.fp8_format, step.recipe.override_linear_precision
        grad8, grad_inverse, amax = cast_gradient(grad, step, _GRADIENT)
        if step.measuring.is_on:
            ctx.scaler.record(step, "BWD", [amax])

        dx = dw = None
        if weight is not None and keeps_dx:
            dx = grad @ weight.to(grad.dtype)
        elif weight is not None:
            weight8, inverse = _for_backward(weight, WEIGHT, ctx.weight_scales, format)
            dx = fp8_gemm(grad8, weight8, grad_inverse, inverse, out_dtype=x_dtype)
        if x is not None and keeps_dw:
            dw = grad.T @ x.to(grad.dtype)
        elif x is not None:
            x8, inverse = _for_backward(x, INPUT, step.scales, format)
            dw = fp8_gemm(grad8.T, x8, grad_inverse, inverse, out_dtype=weight_dtype)
        return dx, dw, grad.sum(0, dtype=bias_dtype) if ctx.needs_input_grad[2] else None, None
