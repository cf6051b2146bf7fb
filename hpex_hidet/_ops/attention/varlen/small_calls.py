"""Small calls with sequences of unequal lengths, and pages in no order."""

import math

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.attention import statistics
from hpex_hidet._runtime.device import Device

_QUERIES, _KEYS, _PAGE_SIZE = 150, 333, 24
_FEW_QUERIES = 16  # up to here their number and their group choose the program


def _boundaries(longest: int, sequences: int, tokens: int) -> Tensor:
    lengths = (longest - torch.arange(sequences) % 3 * (longest // 3)).clamp(min=1)
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).clamp(max=tokens)


def _keys(call: Named, make: Maker, sequences: int) -> Named:
    key, longest = call["key"], make.size(call["max_k"], _KEYS)
    small: Named = {"max_k": longest}
    if call["block_table"] is None:
        leading = [make.size(len(key), sequences * _KEYS)]
        longest = ceil_div(leading[0], sequences)
    else:
        page_size = min(key.shape[1], _PAGE_SIZE)
        width = ceil_div(longest := max(longest, 1), page_size)
        leading = [sequences * width, page_size]
        small["block_table"] = make.holding(call["block_table"], make.integers(0, leading[0])([sequences, width]))
    boundaries = _boundaries(longest, sequences, math.prod(leading))
    small["cu_seq_k"] = make.holding(call["cu_seq_k"], boundaries)
    small["seqused_k"] = make.holding(call["seqused_k"], boundaries.diff() * 9 // 10)
    kv_heads = make.size(key.shape[-2], 2)
    return small | {
        name: make.tensor(call[name], (*leading, kv_heads, call[name].shape[-1])) for name in ("key", "value")
    }


def _small_call(call: Named, make: Maker) -> Named:
    (tokens, heads, head), sequences = call["query"].shape, make.size(len(call["cu_seq_q"]) - 1, 3)
    small, group, max_q = _keys(call, make, sequences), heads // call["key"].shape[-2], min(call["max_q"], tokens)
    if max_q > _FEW_QUERIES:
        group, max_q = make.size(group, min(group, 2)), make.size(max_q, _QUERIES)
    tokens, heads = max(make.size(tokens, 2 * max_q + 1), max_q), small["key"].shape[-2] * group
    return small | {
        "query": make.tensor(call["query"], (tokens, heads, head)),
        "cu_seq_q": make.holding(call["cu_seq_q"], _boundaries(max_q, sequences, tokens)),
        "sinks": make.tensor(call["sinks"], [heads], make.between(2, 6)),
        "max_q": max_q,
        "left": call["left"] if call["left"] < 0 else 200,
        "right": min(call["right"], 9),
        "scale": head**-0.5,
        "softcap": call["softcap"] and 1.5,
    }


def _comparable(call: Named, results: list[Tensor], device: Device | None) -> list[Tensor]:
    """The statistics are only as precise as the 16-bit weights that they came from."""
    results = [results[0], *(statistics.log_sums(device, kept, None) for kept in results[1:])]
    return [result if result.dtype is torch.float64 else result.to(call["query"].dtype) for result in results]


VARLEN = Family(
    "varlen_attention",
    _small_call,
    comparable=_comparable,
    label=lambda call: f"on {list(call['key'].shape)}",
    flops=lambda call: 2 * math.prod(call["query"].shape) * call["max_k"],
    flags=["seqused_k", "block_table", "softcap", "sinks"],
)
