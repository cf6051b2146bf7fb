"""Brings Gaudi's forms of RoPE to the op's."""

import math
import numbers
from typing import Literal

import torch
from torch import Tensor

from _hpex_kernels.rope.schedule import Pairing
from hpex_hidet._ops._core import checks

Operands = tuple[Tensor, Tensor, Tensor | None, Pairing, bool, torch.dtype]
"""The op's arguments after `p`: cos, sin, position ids, pairing, whether to turn backward, and the result's dtype."""
Cuts = Literal["nothing", "channels", "rows or channels"]
"""What may be cut from a larger table at offset 0. Only V1 knows that the first axis holds positions."""


def _window(name: str, table: Tensor, p: Tensor, offset: int, may_cut_rows: bool) -> Tensor:
    """The part of a table that `offset` picks: channels if it is wide enough, and otherwise rows."""
    width = p.shape[-1]
    if table.shape[-1] > width and table.shape[-1] >= offset + width:
        return table[..., offset : offset + width]
    has_rows = may_cut_rows and table.dim() == p.dim() > 1 and table.shape[-1] == width
    if has_rows and len(table) >= offset + len(p) and len(table) != len(p):
        return table[offset : offset + len(p)]
    if offset:
        raise ValueError(
            f"with offset {offset}, {name} must have at least {offset + width} channels or {offset + len(p)} rows, "
            f"got {list(table.shape)}"
        )
    return table


def around_window(grad: Tensor | None, shape: torch.Size, offset: int) -> Tensor | None:
    """From the gradient of what was cut from a table of this shape, to that of the table."""
    if grad is None or grad.shape == shape:
        return grad
    axis = -1 if grad.shape[-1] != shape[-1] else 0
    return grad.new_zeros(shape).slice_scatter(grad, axis, offset, offset + grad.shape[axis])


def _as_lookup_table(name: str, table: Tensor) -> Tensor:
    if table.dim() < 2 or math.prod(table.shape[:-2]) != 1:
        raise ValueError(f"with position_ids, {name} must have shape [1, 1, T, D] or [T, D], got {list(table.shape)}")
    return table.view(table.shape[-2:])


def _ids_for_every_head(ids: Tensor, p: Tensor) -> Tensor:
    checks.is_tensor("position_ids", ids)
    if p.dim() != 4:
        raise ValueError(f"with position_ids, p must have shape [B, H, S, D], got {list(p.shape)}")
    checks.broadcasts_to("position_ids", ids.shape, (p.shape[0], p.shape[2]))
    return ids.unsqueeze(1) if ids.dim() == 2 else ids


def from_tables(
    p: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None, offset: int, pairing: Pairing, cuts: Cuts
) -> Operands:
    dtype = None
    for name, tensor in (("p", p), ("cos", cos), ("sin", sin)):
        checks.is_tensor(name, tensor)
        checks.has_rows(name, tensor)
        if dtype is None or tensor.itemsize > dtype.itemsize:
            dtype = tensor.dtype
    assert dtype
    if not isinstance(offset, (int, numbers.Integral, torch.SymInt)) or offset < 0:
        raise ValueError(f"offset must be an integer of at least 0, got {offset!r}")
    if cuts != "nothing":
        may_cut_rows = ids is None and (offset > 0 or cuts == "rows or channels")
        cos, sin = _window("cos", cos, p, offset, may_cut_rows), _window("sin", sin, p, offset, may_cut_rows)
    if ids is not None:
        cos, sin, ids = _as_lookup_table("cos", cos), _as_lookup_table("sin", sin), _ids_for_every_head(ids, p)
    return cos, sin, ids, pairing, False, dtype


def from_cache(p: Tensor, rope_cache: Tensor) -> Operands:
    checks.is_tensor("p", p)
    checks.is_tensor("rope_cache", rope_cache)
    if p.dim() != 4:
        raise ValueError(f"with rope_cache, p must have shape [S, B, H, D], got {list(p.shape)}")
    tokens, batch = p.shape[:2]
    if rope_cache.dim() >= 3 and rope_cache.shape[-1] == 2:
        # Gaudi cuts the cache and then reshapes it, so a cache of shape [1, S, r/2, 2] works too.
        cache = rope_cache[:tokens]
        entries, rotary = math.prod(cache.shape[:-2]), 2 * cache.shape[-2]
        if entries in (tokens, tokens * batch):
            table = cache.reshape(tokens, 1 if entries == tokens else batch, 1, rotary)
            return table, table, None, "cached", False, p.dtype
    raise ValueError(
        f"rope_cache must have shape [T, r/2, 2] or [T, {batch}, r/2, 2] with T >= {tokens}, "
        f"got {list(rope_cache.shape)}"
    )
