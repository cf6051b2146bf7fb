"""Where the tables lie. It is checked and uploaded once for each model, and then looked up."""

import functools
import itertools
import math
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from _hpex_kernels.embedding.schedule import Record, panel_for
from _hpex_kernels.kernel import Target
from hpex_hidet._ops._core import capture
from hpex_hidet._ops._core.checks import MAX_EXTENT

Integers = tuple[int, ...]

_CHANGED = "weights_offsets, D_offsets or kernel_mode changed under a graph: make one lookup, and capture again"

_read: dict[int, "_Reading"] = {}
"""By the `id` of a living tensor, ours or on a GPU."""
_captured: dict[int, object] = {}
"""What a CUDA graph knows only by address, and so must outlive the caches."""


class _Reading(NamedTuple):
    integers: Integers
    copy: Tensor | None
    """What a graph compares the tensor with. None for one of ours, which nothing changes."""


class Tables(NamedTuple):
    features: Sequence[Record]
    """In the order of the output's columns. Several may share a table."""
    feature_records: Tensor
    table_records: Tensor
    """Each table once, in the order of memory."""
    rows: int
    columns: int
    widest: int
    singles: int
    last_single: int
    has_gaps: bool
    """Whether some elements belong to no row."""
    panels: Integers
    alignment: int


def _remember(tensor: Tensor, reading: _Reading) -> None:
    if id(tensor) not in _read:
        weakref.finalize(tensor, _read.pop, id(tensor), None)
    _read[id(tensor)] = reading


def integers_of(tensor: Tensor) -> Integers:
    """Waits for a caller's tensor on a GPU, as `.data` and collectives change one without changing its version."""
    known = _read.get(id(tensor))
    if known and known.copy is None:
        return known.integers
    if tensor.is_cpu:
        return tuple(tensor.tolist())
    if known and known.copy is not None and capture.is_under_way():
        _captured[id(known)] = known
        torch._assert_async((tensor == known.copy).all(), _CHANGED)
        return known.integers
    capture.refuse("The first lookup with these weights_offsets and D_offsets", "it reads them from the GPU")
    integers = tuple(tensor.tolist())
    if not known or known.integers != integers:
        _remember(tensor, _Reading(integers, tensor.clone()))
    return integers


@functools.lru_cache(maxsize=1024)
def tensor_of(words: bytes, place: torch.device) -> Tensor:
    """A list of int64 as an op's argument. It lies beside the others, as a graph cannot replay with a host tensor."""
    integers = tuple(memoryview(words).cast("q"))
    with (
        capture.only_once("The first lookup in these tables", "it uploads their layout"),
        # Later calls get this tensor too, so it must not be the fake or wrapper that this call's mode would make.
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch.inference_mode(False),
    ):
        tensor = torch.tensor(integers, dtype=torch.int64, device=place)
    _remember(tensor, _Reading(integers, None))
    return tensor


def _widths(columns: Integers) -> list[int]:
    if columns[0]:
        raise ValueError(f"D_offsets must start at 0, got {columns[0]}")
    for before, after in itertools.pairwise(columns):
        if not before < after <= MAX_EXTENT:
            raise ValueError(f"D_offsets must increase, to at most 2**30, got {after} after {before}")
    return [after - before for before, after in itertools.pairwise(columns)]


def _distinct_tables(starts: Integers, widths: Sequence[int], size: int, target: Target) -> dict[int, Record]:
    """By their starts. Each runs to the next start, or to the end."""
    width_at: dict[int, int] = {}
    for start, width in zip(starts, widths, strict=False):
        if width_at.setdefault(start, width) != width:
            raise ValueError(
                f"tables that share an entry of weights_offsets must have one width, got {width_at[start]} and {width}"
            )
    edges, tables, rows_before = sorted({*starts, size}), {}, 0
    if edges[0] < 0 or edges[-1] > size or size in width_at:
        wrong = edges[0] if edges[0] < 0 else edges[-1]
        raise ValueError(f"weights_offsets must lie inside host_weights, from 0 to {size - 1}, got {wrong}")
    for start, end in itertools.pairwise(edges):
        if width := width_at.get(start, 0):
            if not (rows := (end - start) // width):
                raise ValueError(f"weights_offsets must leave room for a row of {width} at {start}, got {end - start}")
            tables[start] = Record(start, rows, width, 0, rows_before, -1, panel_for(width, target))
            rows_before += rows
    if rows_before >= MAX_EXTENT:
        raise ValueError(f"host_weights must have fewer than 2**30 rows in all, got {rows_before}")
    return tables


@functools.lru_cache(maxsize=256)
def _describe(
    starts: Integers, columns: Integers, modes: Integers | None, size: int, target: Target, place: torch.device
) -> Tables:
    if wrong := set(modes or ()) - {0, 1, 2}:
        raise ValueError(f"kernel_mode must hold 0, 1 or 2 for each table, got {min(wrong)}")
    widths = _widths(columns)
    tables, features, singles = _distinct_tables(starts, widths, size, target), [], list[int]()
    for number, (start, column) in enumerate(zip(starts, columns[:-1], strict=False)):
        is_single = modes is not None and modes[number] == 0
        features.append(tables[start]._replace(column=column, single=len(singles) if is_single else -1))
        singles += [number] * is_single
    if place.type != "cpu":
        capture.refuse("The first lookup in these tables", "it uploads their layout")
    return Tables(
        features,
        torch.tensor(features, dtype=torch.int64, device=place),
        torch.tensor([*tables.values()], dtype=torch.int64, device=place),
        rows=sum(table.rows for table in tables.values()),
        columns=columns[-1],
        widest=max(widths),
        singles=len(singles),
        last_single=max(singles, default=-1),
        has_gaps=sum(table.rows * table.width for table in tables.values()) < size,
        panels=tuple(sorted({table.panel for table in tables.values()})),
        alignment=math.gcd(8, *widths, *tables),
    )


def describe(
    weights_offsets: Tensor, D_offsets: Tensor, modes: Tensor | None, size: int, target: Target, place: torch.device
) -> Tables:
    kernel_mode = None if modes is None else integers_of(modes)
    tables = _describe(integers_of(weights_offsets), integers_of(D_offsets), kernel_mode, size, target, place)
    if place.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _captured[id(tables)] = tables
    return tables
