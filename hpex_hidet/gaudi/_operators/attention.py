"""The operators under Gaudi's `FusedSDPA`. Heads only broadcast here: grouped heads come at rank 5."""

import torch
from torch import Tensor

from hpex_hidet._ops.attention import call, forward, spans


def _prepared(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    p: float,
    scale: float,
    is_causal: bool,
    valid_seq_len: Tensor | None,
    seq_padding_type: str,
) -> call.Call:
    call.check_tensors(q, k, v, attention_mask)
    visible = None if valid_seq_len is None else spans.of_lengths(valid_seq_len, seq_padding_type, q, k)
    return call.prepare(q, k, v, attention_mask, visible, is_causal, scale, p, grouped=False)


def sdpa_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    p: float,
    scale: float,
    is_causal: bool,
    softmax_mode: str,
    valid_seq_len: Tensor | None,
    seq_padding_type: str,
) -> tuple[Tensor, Tensor, Tensor]:
    prepared = _prepared(q, k, v, attention_mask, p, scale, is_causal, valid_seq_len, seq_padding_type)
    with torch.no_grad():
        probabilities, kept = prepared.probabilities(), prepared.dropout_mask()
    return prepared.output(), probabilities, kept


def sdpa_recomp_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attention_mask: Tensor | None,
    p: float,
    scale: float,
    is_causal: bool,
    requires_backward: bool,
    softmax_mode: str,
    valid_seq_len: Tensor | None,
    seq_padding_type: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    prepared = _prepared(q, k, v, attention_mask, p, scale, is_causal, valid_seq_len, seq_padding_type)
    seed = q.new_zeros(1, dtype=torch.int64) if prepared.seed is None else prepared.seed
    if not requires_backward:
        return prepared.output(), q.new_zeros(1, dtype=torch.float32), q.new_zeros(1, dtype=torch.float32), seed
    out, statistics = map(prepared.for_caller, forward.statistics_op(*prepared.operands, *prepared.options))
    has_bias = attention_mask is not None and attention_mask.is_floating_point()
    return out, forward.natural_tops_op(statistics, out.dtype, has_bias), statistics[..., 1:].contiguous(), seed
