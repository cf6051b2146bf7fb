from typing import Any

from torch import Tensor

from hpex_hidet._ops._core.autograd import Function, gradients_for
from hpex_hidet._ops._core.checks import FP8
from hpex_hidet._ops._core.scales import constant
from hpex_hidet._ops.attention import call
from hpex_hidet._ops.fp8_attention import call as fp8_call

__all__ = ["Fp8FusedSDPA", "fp8_fused_sdpa", "fp8_sdpa_bwd_wrapper", "fp8_sdpa_fwd_wrapper"]


def fp8_sdpa_fwd_wrapper(
    ctx: Any,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool | None = False,
    scale: float | None = None,
    softmax_mode: str = "None",
    d_scale_q: Tensor | float | None = None,
    d_scale_k: Tensor | float | None = None,
    d_scale_v: Tensor | float | None = None,
    q_scale_s: Tensor | float | None = None,
    q_scale_o: Tensor | float | None = None,
    d_scale_s: Tensor | float | None = None,
    is_amax_s: bool = False,
    is_amax_o: bool = False,
    valid_seq_len: Tensor | None = None,
    seq_padding_type: str = "left",
    recompute: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The forward half of a Function of your own, whose first arguments are q, k and v before you cast them."""
    prepared = fp8_call.prepare(q, k, v, attn_mask, dropout_p, is_causal, scale, valid_seq_len, seq_padding_type)
    scales = fp8_call.Scales(d_scale_q, d_scale_k, d_scale_v, q_scale_s, d_scale_s, q_scale_o)
    inputs = call.with_mask(ctx, q, k, v, attn_mask)
    trains, measures = any(ctx.needs_input_grad[:3]) or len(inputs) == 4, bool(is_amax_s or is_amax_o)
    ctx.trains = trains
    out, amax_s, amax_o = fp8_call.forward(ctx, prepared, scales, inputs, trains, measures)
    ctx.mark_non_differentiable(amax_s, amax_o, *([] if trains else [out]))
    return out, amax_s, amax_o


def fp8_sdpa_bwd_wrapper(ctx: Any, dout: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
    """The backward half: the gradients of the dequantised q, k and v and of the mask, and None for other arguments."""
    if not ctx.trains:  # only a scale asked for one
        return gradients_for(ctx)
    return call.by_argument(ctx, fp8_call.backward(ctx, dout)[:-1])


class Fp8FusedSDPA(Function):
    """`fp8_fused_sdpa` with positional arguments."""

    forward = staticmethod(fp8_sdpa_fwd_wrapper)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *args: Any) -> tuple[Tensor | None, ...]:
        if ctx.trains and (dout.dtype in FP8 or (any(ctx.needs_input_grad[:3]) and ctx.inputs[0][1] in FP8)):
            raise RuntimeError(
                "fp8_fused_sdpa has no gradient for FP8 tensors, as autograd would round it to FP8 with no scale; train"
                " with transformer_engine.FusedAttention, or cast inside a Function that uses fp8_sdpa_fwd_wrapper"
            )
        return fp8_sdpa_bwd_wrapper(ctx, dout)


def fp8_fused_sdpa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool | None = False,
    scale: float | None = None,
    softmax_mode: str = "None",
    d_scale_q: Tensor | float | None = None,
    d_scale_k: Tensor | float | None = None,
    d_scale_v: Tensor | float | None = None,
    q_scale_s: Tensor | float | None = None,
    q_scale_o: Tensor | float | None = None,
    d_scale_s: Tensor | float | None = None,
    is_amax_s: bool = False,
    is_amax_o: bool = False,
    valid_seq_len: Tensor | None = None,
    seq_padding_type: str = "left",
    recompute: bool | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`FusedSDPA` of `q * d_scale_q`, `k * d_scale_k` and `v * d_scale_v`, for q, k and v in one FP8 format.

    The result is `(out, amax_s, amax_o)`. `out` is bfloat16, or with `q_scale_o` it is multiplied by that and cast to
    q's format. The amaxes, of the probabilities and of the output before that scale, mean something only if asked for.
    With q, k and v in a wider dtype and no scales, this is ordinary attention that measures them.

    The probabilities are not rounded to FP8, so `q_scale_s * d_scale_s` only multiplies the output; without
    `d_scale_s` it is 1. `softmax_mode` and `recompute` change nothing.
    """
    given = d_scale_q, d_scale_k, d_scale_v, q_scale_s, q_scale_o, d_scale_s
    # A Parameter would send the call through autograd, where Dynamo refuses a tensor that comes twice.
    scales = [constant(one) if isinstance(one, Tensor) else one for one in given]
    options = is_amax_s, is_amax_o, valid_seq_len, seq_padding_type, recompute
    return Fp8FusedSDPA.apply(q, k, v, attn_mask, dropout_p, is_causal, scale, softmax_mode, *scales, *options)
