"""Cuts a large call down to one whose reference, in float64, takes a moment and little memory."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hpex_hidet._reference.moe import by_expert

_MOST_ELEMENTS = 1 << 19
_MOST_INDICES = 1 << 17
_MOST_SCORES = 1 << 22
_LEAST_ROWS = 16
_SEVERAL_TILES = 1024
_EXPERT_WIDTH, _EXPERT_ROWS = 328, 150


def _halved(size: int) -> int:
    """Odd, so that the last tile is ragged."""
    return size // 2 | 1


def _corner(value: Any, limits: Sequence[int | None]) -> Any:
    """A view within the limits, which line up with the last axes, as in broadcasting."""
    if not isinstance(value, Tensor) or not value.dim():
        return value
    slices = [slice(limit) for limit in limits[-value.dim() :]]
    return value[..., *slices]


def _fewer_rows(arguments: dict[str, Any]) -> dict[str, Any]:
    shape: list[int] = list(next(iter(arguments.values())).shape) or [1]
    *leading, width = shape
    while math.prod(leading) > max(_MOST_ELEMENTS // width, _LEAST_ROWS):
        axis = leading.index(max(leading))
        leading[axis] = _halved(leading[axis])
    smaller = {name: _corner(value, [*leading, None]) for name, value in arguments.items()}
    if (ids := arguments.get("position_ids")) is not None:  # they pick from the whole tables
        smaller.update(cos=arguments["cos"], sin=arguments["sin"], position_ids=_corner(ids, leading))
    return smaller


def _fewer_scores(arguments: dict[str, Any]) -> dict[str, Any]:
    (batch, heads, queries, head), (_, kv_heads, keys, _) = arguments["query"].shape, arguments["key"].shape
    group = heads // kv_heads
    # The reference also copies the keys for every head of queries.
    while batch * kv_heads * group * max(queries, head) * keys > _MOST_SCORES and keys > 1:
        if max(queries, keys) > _SEVERAL_TILES or batch == kv_heads == 1:
            queries, keys = (_halved(queries), keys) if queries > keys else (queries, _halved(keys))
        else:
            batch, kv_heads = (_halved(batch), kv_heads) if batch > kv_heads else (batch, _halved(kv_heads))
    by_query, by_key = [batch, kv_heads * group, queries, None], [batch, kv_heads, keys, None]
    limits = {"key": by_key, "value": by_key, "attn_mask": [*by_query[:3], keys]}
    return {name: _corner(value, limits.get(name, by_query)) for name, value in arguments.items()}


def _fewer_indices(arguments: dict[str, Any]) -> dict[str, Any]:
    """Thins out every bag. With a `kernel_mode`, the indices must keep their places."""
    step = 1 if arguments["kernel_mode"] is not None else len(arguments["indices"]) // _MOST_INDICES + 1
    thinned = {
        name: value[::step] for name in ("indices", "indice_weights") if (value := arguments.get(name)) is not None
    }
    return arguments | thinned | {"offsets": (arguments["offsets"] + step - 1) // step}


def _fewer_heads(arguments: dict[str, Any]) -> dict[str, Any]:
    return arguments | {"cache": _corner(arguments["cache"], [2, None, None])}


def _fewer_groups(arguments: dict[str, Any]) -> dict[str, Any]:
    packed, scale = arguments["input"], arguments["scale"]
    if packed.dim() < 2:
        return arguments
    group = packed.shape[-2] // scale.shape[-2]
    groups = max(_MOST_ELEMENTS // (group * scale.shape[-1]), 2)
    smaller = {name: _corner(value, [groups, None]) for name, value in arguments.items()}
    return smaller | {"input": _corner(packed, [groups * group, None])}


def _smaller_experts(arguments: dict[str, Any]) -> dict[str, Any]:
    """Their widths are not compiled in. Each keeps its alignment, and an expert keeps several tiles of tokens."""
    x, gate, order = arguments["x"], by_expert(arguments["gate"]), 1 if arguments["permuted"] else -1
    parts, top_k = 1 if arguments["up"] else 2, arguments["ids"].shape[1] if "ids" in arguments else len(gate)
    sizes = gate[0].shape[::order][0] // parts, x.shape[1]
    inner, hidden = (min(size, _EXPERT_WIDTH + size % 8) for size in sizes)
    tokens = _EXPERT_ROWS * len(gate) // top_k + 1
    smaller = {name: _corner(value, [tokens, None]) for name, value in arguments.items()}
    for name, limits in ("gate", [parts * inner, hidden]), ("up", [inner, hidden]), ("down", [hidden, inner]):
        if name in arguments:
            smaller[name] = [_corner(matrix, limits[::order]) for matrix in arguments[name]]
    return smaller | {"x": x[:tokens, :hidden]}


def _less_depth(arguments: dict[str, Any]) -> dict[str, Any]:
    """The rows and columns choose the program, so they stay."""
    depth = _SEVERAL_TILES + 16  # ragged, and still aligned
    return arguments | {"a": _corner(arguments["a"], [depth]), "b": _corner(arguments["b"], [depth, None])}


# By how an op's name starts. Any other op is checked whole.
_WAYS = {
    "attention": _fewer_scores,
    "embedding": _fewer_indices,
    "fast_math": _fewer_rows,
    "fp8_gemm": _less_depth,
    "fp8_cast": _fewer_rows,
    "int4": _fewer_groups,
    "kv_": _fewer_heads,
    "moe": _smaller_experts,
    "rms_norm": _fewer_rows,
    "rope": _fewer_rows,
    "softmax": _fewer_rows,
    "masked_softmax": _fewer_rows,
}


def smaller_arguments(op: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Views of the same tensors, by the names in the op's schema. Widths stay, so the same program runs."""
    return next((shrink(arguments) for start, shrink in _WAYS.items() if op.startswith(start)), arguments)


def smaller_sizes(sizes: Sequence[int]) -> list[int]:
    """For a multi-tensor rule. The largest tensors still span several chunks, and the number of tensors stays."""
    smaller, limit = list(sizes), _MOST_ELEMENTS
    for row in sorted(range(len(sizes)), key=lambda row: -sizes[row]):
        smaller[row] = min(sizes[row], limit + row + 1)
        limit = max(limit // 4, 256)
    return smaller
