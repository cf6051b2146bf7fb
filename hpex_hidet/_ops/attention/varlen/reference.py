"""One sequence after another, with every integer clamped as a GPU clamps it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops.attention import reference, spans
from hpex_hidet._ops.attention.operands import ExtendedForward
from hpex_hidet._ops.attention.varlen.operands import Varlen


def _range(boundaries: list[int], sequence: int, tokens: int) -> range:
    first = min(max(boundaries[sequence], 0), tokens)
    return range(first, min(max(boundaries[sequence + 1], first), tokens))


def _keys_and_values(call: Varlen) -> Iterator[list[Tensor]]:
    used = [call.capacity] * call.sequences if call.seqused_k is None else call.seqused_k.clamp(min=0).tolist()
    if (table := call.block_table) is None:
        assert call.cu_seq_k is not None
        boundaries = call.cu_seq_k.tolist()
        for sequence, length in enumerate(used):
            own = _range(boundaries, sequence, call.capacity)[:length]
            yield [pool[own.start : own.stop] for pool in (call.key, call.value)]
        return
    for row, length in zip(table.clamp(0, len(call.key) - 1).long(), used, strict=True):
        position = torch.arange(min(length, call.capacity), device=row.device)
        page, slot = row[position // max(call.key.shape[1], 1)], position % max(call.key.shape[1], 1)
        yield [pool[page, slot] for pool in (call.key, call.value)]


def each_sequence(call: Varlen) -> Iterator[tuple[slice, ExtendedForward]]:
    """Its tokens, and its attention as a batch of one."""
    boundaries, (left, right) = call.cu_seq_q.tolist(), call.window
    for sequence, (k, v) in enumerate(_keys_and_values(call)):
        own = _range(boundaries, sequence, len(call.query))[: call.max_q]
        position = torch.arange(len(own), device=k.device) + len(k) - len(own)
        visible = spans.between((position - left).clamp(min=0), (position + right + 1).clamp(0, len(k)))
        q, k, v = (tensor.transpose(0, 1)[None] for tensor in (call.query[own.start : own.stop], k, v))
        attention = ExtendedForward(q, k, v, None, visible, None, call.sinks, False, call.scale, 0.0, call.softcap)
        yield slice(own.start, own.stop), attention


def forward(*arguments: Any) -> Tensor:
    call = Varlen(*arguments)
    out = call.query.new_zeros((*call.query.shape[:2], call.value.shape[-1]))
    for tokens, attention in each_sequence(call):
        out[tokens] = reference.output_of(attention)[0].transpose(0, 1)
    return out


def forward_with_statistics(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Varlen(*arguments)
    (tokens, heads, _), dtype = call.query.shape, torch.promote_types(call.query.dtype, torch.float32)
    statistics = call.query.new_zeros((1, heads, tokens, 2), dtype=dtype)
    for own, attention in each_sequence(call):
        statistics[:, :, own] = reference.statistics_of(attention)
    return forward(*arguments), statistics
