"""Rules of position as spans: for each query, its first key and the one after its last, in int32 `[..., queries, 2]`.

They take memory in proportion to the tokens, and let the kernels skip every tile that lies outside them.
"""

import numbers
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture, checks


def between(first: Tensor, end: Tensor) -> Tensor:
    return torch.stack(torch.broadcast_tensors(first, end), -1).int()


def intersection(spans: Tensor | None, others: Tensor) -> Tensor:
    if spans is None:
        return others
    return between(torch.maximum(spans[..., 0], others[..., 0]), torch.minimum(spans[..., 1], others[..., 1]))


def _positions(q: Tensor) -> Tensor:
    return torch.arange(q.shape[-2], device=q.device)


def causal(q: Tensor) -> Tensor:
    positions = _positions(q)
    return between(torch.zeros_like(positions), positions + 1)


def as_mask(spans: Tensor, keys: int) -> Tensor:
    key = torch.arange(keys, device=spans.device)
    return (spans[..., :1] <= key) & (key < spans[..., -1:])


def up_to_itself(spans: Tensor, q: Tensor) -> Tensor:
    """Adds causality."""
    return between(spans[..., 0], torch.minimum(spans[..., 1], _positions(q) + 1))


def of_window(sliding_window: int, q: Tensor, lead: int) -> Tensor:
    """Query i stands at key `i + lead`."""
    if not isinstance(sliding_window, (int, numbers.Integral, torch.SymInt)) or isinstance(sliding_window, bool):
        raise TypeError(f"sliding_window must be an integer, got {type(sliding_window).__name__}")
    if sliding_window < 1:
        raise ValueError(f"sliding_window must be at least 1, got {sliding_window}")
    reach, positions = min(sliding_window, checks.MAX_EXTENT - 1), _positions(q) + lead
    return between(positions - (reach - 1), positions + reach)


def _integers(name: str, tensor: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Positions in a sequence that attends to itself. Those that only a GPU or a replay sees are clamped to it."""
    checks.is_tensor(name, tensor)
    checks.has_dtype(name, tensor, (torch.int32, torch.int64))
    tokens = q.shape[-2]
    if k.shape[-2] != tokens:
        raise ValueError(f"with {name}, key must have the query's {tokens} tokens, got {k.shape[-2]}")
    if _is_on_host(tensor):
        with capture.unrecorded():
            if len(outside := tensor[(tensor < 0) | (tensor > tokens)]):
                raise ValueError(f"{name} must hold values from 0 to {tokens}, got {int(outside[0])}")
    return tensor.to(q.device, torch.int64).clamp(0, tokens)


def _is_on_host(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and type(tensor) is Tensor and tensor.is_cpu


def _by_sequence(name: str, spans: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """From `[batch, queries, 2]` to the rank of the scores."""
    rank = max(q.dim(), k.dim())
    batch = max(tensor.shape[0] for tensor in (q, k) if tensor.dim() == rank) if rank > 2 else 1
    if len(spans) not in (1, batch):
        raise ValueError(f"{name} must have an entry for each of {batch} sequences, got {len(spans)}")
    return spans.view(len(spans), *[1] * (rank - 3), *spans.shape[1:])


def of_lengths(valid_seq_len: Tensor, seq_padding_type: str, q: Tensor, k: Tensor) -> Tensor:
    """Real tokens see each other, and padding sees nothing."""
    if not isinstance(seq_padding_type, str) or seq_padding_type.lower() not in ("left", "right"):
        raise ValueError(f'with valid_seq_len, seq_padding_type must be "left" or "right", got {seq_padding_type!r}')
    left_padded = seq_padding_type.lower() == "left"
    lengths = _integers("valid_seq_len", valid_seq_len, q, k).reshape(-1, 1)
    first, positions = q.shape[-2] - lengths if left_padded else torch.zeros_like(lengths), _positions(q)
    is_real = (first <= positions) & (positions < first + lengths)
    return _by_sequence("valid_seq_len", between(first, first + lengths * is_real), q, k)


def of_boundaries(cu_seqlens: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """Each token sees those between the same two boundaries. The row's own ends are boundaries too."""
    boundaries = _integers("cu_seqlens", cu_seqlens, q, k)
    if cu_seqlens.dim() not in (1, 2):
        raise ValueError(f"cu_seqlens must have shape [N] or [batch, N], got {list(cu_seqlens.shape)}")
    if _is_on_host(cu_seqlens):
        with capture.unrecorded():
            if (cu_seqlens.diff() < 0).any():
                raise ValueError(f"cu_seqlens must not decrease, got a step of {int(cu_seqlens.diff().min())}")
    boundaries = torch.atleast_2d(boundaries).contiguous()
    rows = len(boundaries)
    sequence = torch.searchsorted(boundaries, _positions(q).repeat(rows, 1), right=True)
    ends = torch.cat([boundaries.new_zeros(rows, 1), boundaries, boundaries.new_full((rows, 1), q.shape[-2])], 1)
    return _by_sequence("cu_seqlens", between(ends.gather(1, sequence), ends.gather(1, sequence + 1)), q, k)


def is_causal_bias(mask: Tensor | None) -> bool:
    """Torch's `CausalBias` is a rule in the guise of a tensor, whose contents mean nothing. Its module loads slowly."""
    return type(mask) is not Tensor and hasattr(mask, "variant") and hasattr(mask, "seq_len_kv")


def lead_of(bias: Any) -> int:
    """How many keys come before the first query."""
    return bias.seq_len_kv - bias.seq_len_q if bias.variant.name == "LOWER_RIGHT" else 0


def of_causal_bias(bias: Any, q: Tensor, k: Tensor) -> Tensor:
    lengths, wanted = [bias.seq_len_q, bias.seq_len_kv], [q.shape[-2], k.shape[-2]]
    if lengths != wanted:
        raise ValueError(f"attn_mask must be a CausalBias for the lengths {wanted}, got one for {lengths}")
    positions = _positions(q)
    return between(torch.zeros_like(positions), positions + (lead_of(bias) + 1))


def of_gaudi_call(
    q: Tensor, k: Tensor, mask: Tensor | None, valid_seq_len: Tensor | None, seq_padding_type: str
) -> tuple[Tensor | None, Tensor | None]:
    """The mask, unless it is a rule, and the spans."""
    visible = None if valid_seq_len is None else of_lengths(valid_seq_len, seq_padding_type, q, k)
    if is_causal_bias(mask):
        return None, intersection(visible, of_causal_bias(mask, q, k))
    return mask, visible


def of_sequences(
    cu_seq_q: Tensor, cu_seq_k: Tensor, max_q: int, window: tuple[int, int], q: Tensor, k: Tensor
) -> Tensor:
    """Queries and keys have boundaries of their own, and a sequence's last query stands at its last key.

    Boundaries are clamped, and a query sees nothing if it is in no sequence or past the first `max_q` of its own.
    """
    token, (left, right) = _positions(q), window
    both = torch.stack([cu_seq_q.clamp(0, q.shape[-2]), cu_seq_k.clamp(0, k.shape[-2])]).long()
    sequence = torch.searchsorted(both[0], token, right=True)
    both = torch.cat([both[:, :1], both, both[:, -1:]], 1)  # so that tokens outside them are in an empty sequence
    (first_query, first_key), (query_end, key_end) = both[:, sequence], both[:, sequence + 1]
    query_end = torch.minimum(query_end, first_query + max_q)
    position, is_real = key_end - query_end + token, (first_query <= token) & (token < query_end)
    return between(torch.maximum(position - left, first_key), torch.minimum(position + (right + 1), key_end) * is_real)
