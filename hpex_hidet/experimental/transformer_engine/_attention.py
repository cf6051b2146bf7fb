from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.autograd import Function
from hpex_hidet._ops.attention import call
from hpex_hidet._ops.fp8_attention import call as fp8_call
from hpex_hidet._ops.fp8_cast import fitted_cast
from hpex_hidet.experimental.transformer_engine._context import dtypes_of
from hpex_hidet.experimental.transformer_engine._gradients import cast_gradient
from hpex_hidet.experimental.transformer_engine._module import Fp8Module
from hpex_hidet.experimental.transformer_engine._scaler import Scaler, Step
from hpex_hidet.experimental.transformer_engine._state import Slots
from hpex_hidet.kernels.FusedSDPA import FusedSDPA

_SLOTS = Slots(forward=4, backward=2)
"""q, k, v and the probabilities; the gradients of the output and of the scores."""
_GRADIENT = _SLOTS.of("bwd").start


class _Attention(Function):
    """`options` are the mask, dropout's probability, whether it is causal, and the scale."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, scaler: Scaler, step: Step, *options: Any) -> Tensor:
        dtype = dtypes_of(step.recipe.fp8_format)[0]
        casts = [fitted_cast(x, dtype, step.scales[slot], step.margin) for slot, x in enumerate((q, k, v))]
        copies, inverses = zip(*(fitted for (fitted,), _ in casts), strict=True)
        given = fp8_call.Scales(d_scale_q=inverses[0], d_scale_k=inverses[1], d_scale_v=inverses[2])
        prepared = fp8_call.prepare(*copies, *options)
        out, amax_s, _ = fp8_call.forward(
            ctx,
            prepared,
            given,
            call.with_mask(ctx, q, k, v, options[0]),
            any(ctx.needs_input_grad),
            step.measures_forward,
        )
        if step.measures_forward:
            scaler.record(step, "FWD", [*(amax for _, amax in casts), amax_s])
        ctx.scaler, ctx.step = scaler, step
        return out.to(autocast_dtype(q) or q.dtype)  # in here, so that the gradient is not rounded to bfloat16 first

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (grad8, inverse), amax = cast_gradient(grad, step := ctx.step, _GRADIENT)
        *gradients, amax_ds = fp8_call.backward(ctx, grad8, d_scale_do=inverse)
        if step.measuring.is_on:
            ctx.scaler.record(step, "BWD", [amax, amax_ds])
        return call.by_argument(ctx, gradients)


class FusedAttention(Fp8Module):
    """`FusedSDPA`, whose query, key, value and output gradient are cast to FP8 under `fp8_autocast`.

    Dropout applies in training mode. The softmax is always exact and backward always recomputes it, so
    `softmax_mode` and `enable_recompute` change nothing.
    """

    def __init__(
        self, scale: float | None = None, attention_dropout: float = 0.0, enable_recompute: bool | None = False
    ) -> None:
        super().__init__(_SLOTS)
        self.scale = None if scale is None else checks.real_number("scale", scale)
        self.attention_dropout = checks.real_number("attention_dropout", attention_dropout)
        if not 0 <= self.attention_dropout <= 1:
            raise ValueError(f"attention_dropout must be between 0 and 1, got {attention_dropout}")
        self.enable_recompute = enable_recompute

    def extra_repr(self) -> str:
        return f"scale={self.scale}, attention_dropout={self.attention_dropout}"

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        is_causal: bool | None = False,
        softmax_mode: str = "None",
    ) -> Tensor:
        dtypes = (getattr(tensor, "dtype", None) for tensor in (query, key, value))
        dtype = next((dtype for dtype in dtypes if dtype in checks.FLOATS), torch.bfloat16)
        query, key, value = (self._as_floats(tensor, dtype) for tensor in (query, key, value))
        call.check_tensors(query, key, value, attention_mask)
        options = attention_mask, self.attention_dropout if self.training else 0.0, bool(is_causal), self.scale
        if self._is_plain_to_compile():
            return FusedSDPA.apply(query, key, value, *options)
        return self._attend(query, key, value, options)

    @capture.never_traced
    def _attend(self, query: Tensor, key: Tensor, value: Tensor, options: tuple[Any, ...]) -> Tensor:
        dtype = autocast_dtype(query)
        for name, tensor in (("query", query), ("key", key), ("value", value)):
            checks.has_dtype(name, tensor, checks.FLOATS if dtype or tensor is query else (query.dtype,))
            checks.is_beside(name, tensor, query)
        with self._step(query.device) as step:
            if step is None:
                return FusedSDPA.apply(query, key, value, *options)
            return _Attention.apply(query, key, value, self._scaler, step, *options)
