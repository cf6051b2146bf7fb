"""Pooled lookups. The arguments are those of the ops in `_ops/embedding`."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened

_PRUNED = -1


def _tables(flat: Tensor, weights_offsets: Tensor, D_offsets: Tensor) -> Iterator[Tensor]:
    starts = weights_offsets.tolist()
    for start, width in zip(starts, D_offsets.diff().tolist(), strict=False):
        end = min((other for other in starts if other > start), default=len(flat))
        yield flat[start : end - (end - start) % width].view(-1, width)


def _uses(offsets: Tensor, table: int, batch: int, is_single: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The positions of a table's indices, the sample that each belongs to, and each sample's number of them."""
    bounds = offsets[table * batch : (table + 1) * batch + 1].long()
    if is_single:
        bounds = torch.arange(table * batch, (table + 1) * batch + 1, device=offsets.device)
    positions = torch.arange(int(bounds[0]), int(bounds[-1]), device=offsets.device)
    return positions, torch.repeat_interleave(bounds.diff()), bounds.diff()


def _terms(
    indices: Tensor, offsets: Tensor, kernel_mode: Tensor | None, table: int, batch: int, mean: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """For each index that is not pruned: its position, its sample, and what its row is divided by."""
    positions, samples, lengths = _uses(offsets, table, batch, kernel_mode is not None and not kernel_mode[table])
    kept = indices[positions] != _PRUNED
    return positions[kept], samples[kept], lengths[samples[kept]] if mean else torch.ones_like(samples[kept])


def forward(
    host_weights: Tensor,
    indice_weights: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    kernel_mode: Tensor | None,
    total_D: int,
    mean: bool,
    dtype: torch.dtype,
) -> Tensor:
    batch, pooled = (len(offsets) - 1) // (len(D_offsets) - 1), []
    for number, table in enumerate(_tables(widened(host_weights), weights_offsets, D_offsets)):
        positions, samples, divisors = _terms(indices, offsets, kernel_mode, number, batch, mean)
        rows = table.index_select(0, indices[positions]) / divisors[:, None]
        if indice_weights is not None:
            rows = rows * indice_weights[positions, None].to(rows.dtype)
        pooled.append(rows.new_zeros(batch, table.shape[1]).index_add(0, samples, rows))
    return torch.cat(pooled, 1).to(dtype)


def backward(
    grad: Tensor,
    indice_weights: Tensor | None,
    indices: Tensor,
    offsets: Tensor,
    weights_offsets: Tensor,
    D_offsets: Tensor,
    kernel_mode: Tensor | None,
    size: int,
    mean: bool,
    dtype: torch.dtype,
) -> Tensor:
    pieces = widened(grad).split(D_offsets.diff().tolist(), 1)
    result = pieces[0].new_zeros(size)
    for number, table in enumerate(_tables(result, weights_offsets, D_offsets)):
        positions, samples, divisors = _terms(indices, offsets, kernel_mode, number, len(grad), mean)
        rows = pieces[number][samples] / divisors[:, None]
        if indice_weights is not None:
            rows = rows * indice_weights[positions, None].to(rows.dtype)
        table.index_add_(0, indices[positions], rows)
    return result.to(dtype)


def products(grad: Tensor, host_weights: Tensor, indices: Tensor, offsets: Tensor, *rest: Any) -> Tensor:
    weights_offsets, D_offsets, kernel_mode, mean = rest
    pieces = widened(grad).split(D_offsets.diff().tolist(), 1)
    result = indices.new_zeros(indices.shape, dtype=torch.promote_types(pieces[0].dtype, host_weights.dtype))
    for number, table in enumerate(_tables(host_weights, weights_offsets, D_offsets)):
        positions, samples, divisors = _terms(indices, offsets, kernel_mode, number, len(grad), mean)
        result[positions] += (table[indices[positions]] * pieces[number][samples]).sum(1) / divisors
    return result
