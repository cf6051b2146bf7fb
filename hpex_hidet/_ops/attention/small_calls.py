"""Attention's small calls, with several tiles of queries and enough steps of keys to go round a ring of slots."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from hpex_hidet._ops.attention import statistics, stock
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._reference import attention, fp8_attention
from hpex_hidet._runtime.device import Device

_QUERIES, _KEYS = 205, 333
_FEW_QUERIES = 16  # up to here their number and their group choose the program
_DROPOUT = 0.25
_OPERANDS = "query", "key", "value", "attn_mask", "spans", "seed"
_SHARED_SCALES = "d_scale_q", "d_scale_k", "d_scale_v", "q_scale_s", "d_scale_s"


def _windows(make: Maker, keys: int, shape: Sequence[int]) -> Tensor:
    """Spans that follow the diagonal, so that some tiles are skipped and some are whole. A few are empty."""
    rows, ends = [1, *shape[:-1]], shape[-1] if shape else 1
    diagonal = torch.linspace(keys, 1, rows[-1]).flip(0).long()
    end = diagonal + make.integers(0, 20)(rows)
    first = (diagonal - make.integers(keys // 2, keys)(rows)).where(make.integers(0, 30)(rows) > 0, end)
    return torch.stack([first, end], -1)[..., -ends:].reshape(tuple(shape))


def _forward_results(call: Named, device: Device) -> Named:
    """What a backward pass starts from."""
    operands, options = [call[name] for name in _OPERANDS], (call["causal"], call["scale"], call["dropout_p"])
    if "d_scale_do" in call:
        scales, numbers = [call[name] for name in _SHARED_SCALES], [1.0] * 6
        out, _, kept = fp8_attention.measured(*operands, *scales, None, *options, *numbers, operands[0].dtype, True)
    else:
        out, kept = attention.forward_with_statistics(*operands, *options)
    return {"output": out, "statistics": statistics.as_kept_on(device, kept, call["attn_mask"])}


def _small_call(call: Named, make: Maker) -> Named:
    seed = make.tensor(call.get("seed"), [1], make.integers(0, 2**62))
    small: Named = {"seed": seed, "dropout_p": 0.0 if seed is None else _DROPOUT} if "seed" in call else {}
    if "query" not in call:  # the mask of dropout
        return small | {"batch": 2, "heads": 3, "queries": 37, "keys": _KEYS}

    (batch, heads, queries, head), (_, kv_heads, keys, _) = call["query"].shape, call["key"].shape
    batch, kv_heads, group, keys = (
        make.size(batch, 2),
        make.size(kv_heads, 2),
        heads // kv_heads,
        make.size(keys, _KEYS),
    )
    if queries > _FEW_QUERIES:
        group, queries = make.size(group, min(group, 2)), make.size(queries, _QUERIES)
    by_query, by_key = (batch, kv_heads * group, queries), (batch, kv_heads, keys)
    for name, rows in ("query", by_query), ("grad", by_query), ("key", by_key), ("value", by_key):
        if name in call:
            small[name] = make.tensor(call[name], (*rows, call[name].shape[3]))
    is_boolean = call["attn_mask"] is not None and call["attn_mask"].dtype is torch.bool
    small["attn_mask"] = make.broadcast(
        call["attn_mask"], (*by_query, keys), make.integers(0, 4) if is_boolean else None
    )
    small["spans"] = make.broadcast(call["spans"], (*by_query, 2), partial(_windows, make, keys))
    small["scale"] = max(head, 1) ** -0.5
    for name in call:
        if f"{name}_number" in call:
            small |= {name: make.broadcast(call[name], [], make.between(0.5, 1)), f"{name}_number": 1.0}
    if "grad" in call:
        results = _forward_results(call | small, make.device)
        small |= results | {"output": make.tensor(call["output"], results["output"].shape).copy_(results["output"])}
    return small


def _comparable(call: Named, results: list[Tensor], device: Device | None) -> list[Tensor]:
    """Whatever is not a gradient or a 16-bit output is only as precise as the 16-bit weights that it came from."""
    if "query" not in call:
        return results
    dtype = torch.bfloat16 if call["query"].itemsize == 1 else call["query"].dtype
    if "grad" not in call and len(results) > 1 and results[-1].numel():
        results = [*results[:-1], statistics.log_sums(device, results[-1], call["attn_mask"])]
    return [result if result.dtype is torch.float64 else result.to(dtype) for result in results]


ATTENTION = Family("attention", _small_call, comparable=_comparable, rival=stock.rival)
FP8_ATTENTION = ATTENTION._replace(name="fp8_attention")
