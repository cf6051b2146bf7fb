from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops.attention import call, spans

__all__ = ["FusedSDPA"]


def _is_left(seq_padding_type: str) -> bool:
    if not isinstance(seq_padding_type, str) or seq_padding_type.lower() not in ("left", "right"):
        raise ValueError(f'with valid_seq_len, seq_padding_type must be "left" or "right", got {seq_padding_type!r}')
    return seq_padding_type.lower() == "left"


class FusedSDPA(call.Attention):
    """`FusedSDPA.apply(q, k, v, ...)` is `dropout(softmax(scale * q @ k.mT + attn_mask)) @ v`.

    At rank 4, k and v may have fewer heads than q: query head h then uses head `h // (q_heads // k_heads)`.
    `valid_seq_len` gives each sequence's number of real tokens; the padding is not seen, and its own rows are zeros.

    The result is `out`, or a tuple of `out`, the probabilities before dropout if asked for, and dropout's int8 mask
    if asked for. Gradients flow from `out` to q, k and v alone.

    The softmax is always exact and backward always recomputes, so `softmax_mode` and `recompute_mode` change nothing.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool | None = False,
        scale: float | None = None,
        softmax_mode: str = "None",
        recompute_mode: bool | None = None,
        valid_seq_len: Tensor | None = None,
        seq_padding_type: str = "left",
        return_dropout_mask: bool = False,
        return_attn_probs: bool = False,
    ) -> Tensor | tuple[Tensor, ...]:
        call.check_tensors(q, k, v, attn_mask)
        visible = None
        if valid_seq_len is not None:
            visible = spans.of_lengths(valid_seq_len, _is_left(seq_padding_type), q, k)
        if spans.is_causal_bias(attn_mask):
            visible, attn_mask = spans.intersection(visible, spans.of_causal_bias(attn_mask, q, k)), None
        prepared = call.prepare(q, k, v, attn_mask, visible, bool(is_causal), scale, dropout_p, q.dim() == 4)
        out = call.saved_for_backward(ctx, prepared, q, k, v)[0] if any(ctx.needs_input_grad) else prepared.output()

        extras = [prepared.probabilities()] if return_attn_probs else []
        if return_dropout_mask:
            extras.append(prepared.dropout_mask() if dropout_p else q.new_ones(1, dtype=torch.int8))
        if not extras:
            return out
        ctx.mark_non_differentiable(*extras)
        ctx.set_materialize_grads(False)  # or backward would be handed zeros of their size
        return out, *extras
