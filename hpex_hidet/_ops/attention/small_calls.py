"""Attention's small calls, with several tiles of queries and enough steps of keys to go round a ring of slots."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.attention import reference, statistics, stock
from hpex_hidet._ops.attention.operands import ExtendedForward, Forward
from hpex_hidet._runtime.device import Device

_QUERIES, _KEYS = 205, 333
_SPLIT_QUERIES, _SPLIT_KEYS = 100, 4200
_FEW_QUERIES = 16  # up to here their number and their group choose the program
_DROPOUT = 0.25
_SOFTCAP, _SINKS = 1.5, (2, 6)  # at which both matter, beside a few hundred normal scores


def _windows(make: Maker, keys: int, shape: Sequence[int]) -> Tensor:
    """Spans that follow the diagonal, so that some tiles are skipped and some are whole. A few are empty."""
    rows, ends = [1, *shape[:-1]], shape[-1] if shape else 1
    diagonal = torch.linspace(keys, 1, rows[-1]).flip(0).long()
    end = diagonal + make.integers(0, 20)(rows)
    first = (diagonal - make.integers(keys // 2, keys)(rows)).where(make.integers(0, 30)(rows) > 0, end)
    return torch.stack([first, end], -1)[..., -ends:].reshape(tuple(shape))


def _as_forward(call: Named) -> Forward | ExtendedForward:
    kind = ExtendedForward if "sinks" in call else Forward
    return kind(*(call[name] for name in kind.types()))


def _forward_results(call: Named, device: Device) -> Named:
    """What a backward pass starts from."""
    out, kept = reference.output_of(record := _as_forward(call)), reference.statistics_of(record)
    return {"output": out, "statistics": statistics.as_kept_on(device, kept, call["attn_mask"])}


def small_call(call: Named, make: Maker, forward: Callable[[Named, Device], Named] = _forward_results) -> Named:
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
    if make.effort == 2:  # only few queries on many keys are split
        batch, kv_heads, keys = 1, 1, make.capped(call["key"].shape[2], _SPLIT_KEYS // 2)
        group, queries = (1, min(queries, _SPLIT_QUERIES)) if queries > _FEW_QUERIES else (group, queries)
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
    if "sinks" in call:
        small["sinks"] = make.tensor(call["sinks"], [kv_heads * group], make.between(*_SINKS))
        small["softcap"] = call["softcap"] and _SOFTCAP
    if "grad" in call:
        results = forward(call | small, make.device)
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


def _flops(call: Named) -> float:
    if "query" not in call:
        return 0
    products = (5 if "grad" in call else 2) / (2 if call["causal"] else 1)
    return 2 * products * math.prod(call["query"].shape) * call["key"].shape[2]


def _after_a_forward_pass(call: Named) -> Named:
    if "grad" not in call:
        return {}
    name = "attention_extended_with_statistics" if "sinks" in call else "attention_with_statistics"
    output, kept = getattr(torch.ops.hpex_hidet, name)(*_as_forward(call))
    return {"output": output, "statistics": kept}


ATTENTION = Family(
    "attention",
    small_call,
    comparable=_comparable,
    rival=stock.rival,
    label=lambda call: f"on {list(call['key'].shape)}" if "key" in call else "",
    flops=_flops,
    flags=["causal", "attn_mask", "spans", "dropout_p", "softcap", "sinks"],
    keeps_values=lambda name, dtype: name == "attn_mask" or not dtype.is_floating_point,
    made_valid=_after_a_forward_pass,
)
