"""Attention."""

import math

from torch import Tensor

from hpex_hidet._ops.attention import call, spans

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    sliding_window: int | None = None,
    cu_seqlens: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """`dropout(softmax(scale * query @ key.mT + attn_mask)) @ value`, without ever storing the scores.

    A boolean mask is True where a query may look. With `is_causal`, query i sees keys 0 to i. With `sliding_window`,
    it sees the keys j for which `abs(i - j) < sliding_window`, where under `causal_lower_right` the last query stands
    at the last key. `cu_seqlens`, of shape `[N]` or `[batch, N]`, holds the boundaries of sequences that are packed
    along the axis of tokens, and each sees only itself. All that are given apply, and a query that sees no key gets
    zeros.

    With `softcap`, each scaled score s becomes `softcap * tanh(s / softcap)` before any mask. `sinks` holds one logit
    for each head of queries, which joins the softmax of every row and has no value.
    """
    call.check_tensors(query, key, value, attn_mask)
    visible, lead = None, 0
    if spans.is_causal_bias(attn_mask):
        visible, lead, attn_mask = spans.of_causal_bias(attn_mask, query, key), spans.lead_of(attn_mask), None
    if sliding_window is not None:
        visible = spans.intersection(visible, spans.of_window(sliding_window, query, lead))
    if cu_seqlens is not None:
        visible = spans.intersection(visible, spans.of_boundaries(cu_seqlens, query, key))
    if enable_gqa:
        key, value = _with_equal_heads(key, value)
    prepared = call.prepare(query, key, value, attn_mask, visible, bool(is_causal), scale, dropout_p, enable_gqa)
    return prepared.output(softcap, sinks)


def _with_equal_heads(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Torch lets each have its own divisor of the query's heads."""
    if min(key.dim(), value.dim()) < 3 or key.shape[-3] == value.shape[-3] or min(key.shape[-3], value.shape[-3]) < 2:
        return key, value
    heads = math.lcm(key.shape[-3], value.shape[-3])
    return key.repeat_interleave(heads // key.shape[-3], -3), value.repeat_interleave(heads // value.shape[-3], -3)
