"""Attention."""

import math
import operator
from typing import Any, cast

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.attention import call, spans, varlen
from hpex_hidet._ops.attention.varlen.operands import check_ranks

__all__ = ["scaled_dot_product_attention", "varlen_attn"]

_MOST_SPLITS = 128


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


def varlen_attn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: int,
    max_k: int,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention within each of several sequences, which are packed as `[tokens, heads, channels]`.

    `cu_seq_q` and `cu_seq_k` are their int32 boundaries, and `seqused_k` may shorten their keys. With a `block_table`,
    key and value are `[pages, page_size, heads, channels]`, and each of its rows lists one sequence's pages. Those two
    have no gradient.

    A sequence's last query stands at its last key. `window_size` is how many keys a query sees before and after its
    own, where -1 is all, so `(-1, 0)` is causal. If `return_aux.lse` is true, the result comes with each row's
    log-sum-exp, as `[heads, tokens]`. With `num_splits=1`, a sequence's bits do not depend on the rest of the batch.
    """
    for name, tensor in ("query", query), ("key", key), ("value", value), ("cu_seq_q", cu_seq_q):
        checks.is_tensor(name, tensor)
    for name, table in ("cu_seq_k", cu_seq_k), ("seqused_k", seqused_k), ("block_table", block_table):
        if table is not None:
            checks.is_tensor(name, table)
    check_ranks(query, key, value, block_table)
    if not enable_gqa and key.shape[-2] != query.shape[1]:
        raise ValueError(f"key must have query's {query.shape[1]} heads unless enable_gqa=True, got {key.shape[-2]}")
    if not (return_aux is None or hasattr(return_aux, "lse")):
        raise TypeError(f"return_aux must be None or torch's AuxRequest, got {type(return_aux).__name__}")
    scale = max(query.shape[2], 1) ** -0.5 if scale is None else checks.real_number("scale", scale)
    lengths = {"max_q": _integer("max_q", max_q), "max_k": _integer("max_k", max_k)}
    first = varlen.prepare(query, key, value, cu_seq_q, cu_seq_k, seqused_k, block_table, None, **lengths)
    arguments = *first, *_window(window_size), scale, None, _splits(num_splits)
    if return_aux is None or not return_aux.lse:
        return varlen.output_op(*arguments)
    out, statistics = varlen.statistics_op(*arguments)
    return out, varlen.log_sums(statistics, out.dtype)


def _integer(name: str, value: Any) -> int:
    """Torch takes a tensor too, such as `lengths.max()`. One beyond the kernels' range means what their limit does."""
    if isinstance(value, torch.SymInt) or (type(value) is int and torch.compiler.is_compiling()):
        return cast(int, value)
    try:
        return max(min(operator.index(value), checks.MAX_EXTENT), -checks.MAX_EXTENT)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None


def _window(window_size: Any) -> tuple[int, int]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise ValueError(f"window_size must have two integers, left and right, got {window_size!r}")
    return _integer("window_size", window_size[0]), _integer("window_size", window_size[1])


def _splits(num_splits: Any) -> int:
    if not 0 <= (splits := 0 if num_splits is None else _integer("num_splits", num_splits)) <= _MOST_SPLITS:
        raise ValueError(f"num_splits must be None or from 0 to {_MOST_SPLITS}, got {num_splits}")
    return splits
