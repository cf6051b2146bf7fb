"""The registered op: check every batch, build its tables, and only then launch."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.multi_tensor.rules import RULES
from _hpex_kernels.multi_tensor.schedule import MULTI_TENSOR, Schedule, problem_for
from hpex_hidet._ops._core import catalog, fallback, first_use
from hpex_hidet._ops._core.dispatch import register
from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops.multi_tensor import reference, validation
from hpex_hidet._ops.multi_tensor.batch import ARGUMENTS, Batch, flatten, unflatten
from hpex_hidet._ops.multi_tensor.replay import RuleReplay
from hpex_hidet._ops.multi_tensor.small_calls import OPTIMIZERS, made_up_batch, results_of
from hpex_hidet._runtime import events, plans, recording
from hpex_hidet._runtime.admission import ExaminedBy, Unserved
from hpex_hidet._runtime.device import CudaDevice, Device, Table

_LOW_ADDRESS = 1 << 40
_UNRECORDED = nullcontext()


class _Rows(NamedTuple):
    """Those rows of a batch that have the same dtypes, each with its tensors laid out alike in dense memory."""

    numbers: Sequence[int]
    sizes: Sequence[int]
    columns: Sequence[Sequence[Tensor]]


class _Piece(NamedTuple):
    """As many rows as fit one table."""

    plan: plans.Plan[Schedule]
    table: Table
    rows: int
    chunks: int


class _Work(NamedTuple):
    batch: Batch
    pieces: list[_Piece]
    copies: list[tuple[Tensor, Tensor]]
    """Each written tensor that the kernel cannot reach in place, and the copy that stands in for it."""


def _laid_out_alike(row: Sequence[Tensor]) -> list[Tensor]:
    """The kernel walks memory in order, so any dense layout will do if the whole row has it."""
    if all(map(Tensor.is_contiguous, row)):
        return list(row)
    strides = torch.empty_like(row[0], device="meta").stride()
    return [t if t.stride() == strides else t.new_empty_strided(t.shape, strides).copy_(t) for t in row]


def _sorted_rows(batch: Batch, place: torch.device, copies: list[tuple[Tensor, Tensor]]) -> list[_Rows]:
    if sizes := validation.plain_sizes(batch, place):
        return [_Rows(range(batch.rows), sizes, batch.columns)]
    rule = RULES[batch.rule]
    by_dtypes: dict[tuple[torch.dtype, ...], dict[int, list[Tensor]]] = defaultdict(dict)
    for number, row in enumerate(zip(*batch.columns, strict=True)):
        validation.check_row(batch, number, place)
        dense = [*_laid_out_alike(row[: len(rule.streams)]), *row[len(rule.streams) :]]
        copies += [(own, copy) for own, copy in zip(row[: len(rule.written)], dense, strict=False) if own is not copy]
        by_dtypes[tuple(tensor.dtype for tensor in row)][number] = dense
    return [
        _Rows(list(rows), [row[0].numel() for row in rows.values()], list(zip(*rows.values(), strict=True)))
        for rows in by_dtypes.values()
    ]


def _examine(call: recording.OpCall, build: events.Build, device: CudaDevice) -> None:
    first_use.examine(ANY_RULE, call.arguments, call.arguments["columns"][0][0].device, build, device)


def _pieces(batch: Batch, rows: _Rows, device: Device, is_recorded: bool) -> Iterator[_Piece]:
    dtypes = tuple([validation.NAMES[column[0].dtype] for column in rows.columns])
    problem = problem_for(batch.rule, dtypes, len(rows.sizes), device.target)
    call = recording.OpCall("multi_tensor", {"rule": batch.rule, "columns": rows.columns, "settings": batch.settings})
    with ExaminedBy(_examine, call), recording.coming_from(call) if is_recorded else _UNRECORDED:
        plan = plans.plan(MULTI_TENSOR, problem, device, (len(rows.sizes), sum(rows.sizes)))
    chunk = plan.schedule.chunk
    for first in range(0, len(rows.sizes), problem.most_rows):
        part = slice(first, first + problem.most_rows)
        sizes = rows.sizes[part]
        *first_chunks, chunks = itertools.accumulate([-(-size // chunk) for size in sizes], initial=0)
        tensors = [*itertools.chain.from_iterable(column[part] for column in rows.columns)]
        yield _Piece(plan, Table([*first_chunks, *sizes, *rows.numbers[part]], tensors), len(sizes), chunks)


def _lacks_memory(address: int, tensor: Tensor) -> bool:
    """Freed storage is null, so a view of it has only its offset for an address."""
    return address in (0, tensor.storage_offset() * tensor.itemsize)


def _has_doubtful_address(works: Sequence[_Work]) -> bool:
    written: list[int] = []
    for work in works:
        written += [own.data_ptr() for own, _ in work.copies]
        for piece in work.pieces:
            addresses = piece.table.words[len(piece.table.integers) :].tolist()
            written += addresses[: piece.rows * len(RULES[work.batch.rule].written)]
            if min(addresses) < _LOW_ADDRESS and any(map(_lacks_memory, addresses, piece.table.tensors)):
                return True
    return len(set(written)) < len(written)


def prepare(batches: Sequence[Batch], is_recorded: bool = False, pinned: Device | None = None) -> list[_Work] | str:
    """All that can fail: checking and compiling. Gives the launches, or the reason why there are no kernels."""
    place = batches[0].device
    device, works = pinned or fallback.device_for(OPTIMIZERS.name, place), [_Work(batch, [], []) for batch in batches]
    parts = [(work, rows) for work in works for rows in _sorted_rows(work.batch, place, work.copies)]
    for batch in batches:
        validation.check_shared_operands(batch, place)
    operands = [column[0] for _, rows in parts for column in rows.columns] + [batch.given for batch in batches]
    if any(tensor is not None and tensor.dtype is torch.float64 for tensor in operands):
        return fallback.NO_FLOAT64
    if isinstance(device, str):
        return device
    try:
        for work, rows in parts:
            work.pieces.extend(_pieces(work.batch, rows, device, is_recorded))
    except Unserved as reason:
        return str(reason)
    if _has_doubtful_address(works):
        validation.check_memory(batches)
    return works


def _launch(work: _Work, found: Tensor) -> None:
    batch, rule = work.batch, RULES[work.batch.rule]
    rate, lr = (batch.lr, 0.0) if isinstance(batch.lr, Tensor) else (None, batch.lr)
    given_stride = rule.given if batch.given is not None and len(batch.given) > 1 else 0
    steps_stride = int(batch.steps_done is not None and batch.steps_done.numel() > 1)
    for plan, table, rows, chunks in work.pieces:
        plan.launch(
            **dict(table=table, rows=rows, chunks=chunks, lr=rate),
            **dict(steps_done=batch.steps_done, steps_stride=steps_stride),
            **dict(given=batch.given, given_stride=given_stride, settings=(lr, *batch.settings.values())),
            partials=found.new_empty(chunks * rule.measures) if rule.measures else None,
            found=found if rule.measures else None,
        )
    for own, copy in work.copies:
        own.copy_(copy)


def allocate(batches: Sequence[Batch], dtype: torch.dtype) -> Tensor:
    measures = {RULES[batch.rule].measures for batch in batches}
    if len(measures) != 1 or not all(batch.rows for batch in batches):
        raise ValueError("the batches of one call must have rows, and the same number of measures")
    return torch.empty(sum(batch.rows for batch in batches), measures.pop(), dtype=dtype, device=batches[0].device)


def _widest_dtype(batches: Sequence[Batch]) -> torch.dtype:
    dtypes = {tensor.dtype for batch in batches for column in batch.columns for tensor in column}
    return torch.float64 if torch.float64 in dtypes else torch.float32


def _fake(*arguments: Any) -> Tensor:
    batches = unflatten(*arguments)
    for batch in batches:
        validation.check_shared_operands(batch, batches[0].device)
        for row in range(batch.rows):
            validation.check_row(batch, row, batches[0].device)
    return allocate(batches, _widest_dtype(batches))


def _implementation(*arguments: Any) -> Tensor:
    batches = unflatten(*arguments)
    found, works = allocate(batches, torch.float32), prepare(batches, bool(recording.listeners))
    if isinstance(works, str):
        fallback.report(events.FellBack(batches[0].rule, works))
        return torch.cat([reference.apply(*batch) for batch in batches]).to(_widest_dtype(batches))
    first = 0
    for work in works:
        _launch(work, found[first : first + work.batch.rows] if len(works) > 1 else found)
        first += work.batch.rows
    torch.autograd.graph.increment_version(arguments[0])
    return found


class _AnyRule:
    """The op as the tools take it: a rule, its columns and its settings."""

    family, replay, words = OPTIMIZERS, RuleReplay, {*RULES}

    def apply(self, batch: Batch) -> None:
        multi_tensor_op(*flatten([batch]))

    def results_on(self, device: Device, call: Named) -> list[Tensor]:
        works = prepare([batch := made_up_batch(call)], pinned=device)
        assert not isinstance(works, str), works
        _launch(works[0], found := allocate([batch], torch.float32))
        return results_of(batch, found)

    def results_by_reference(self, call: Named) -> list[Tensor]:
        return results_of(batch := made_up_batch(call), reference.apply(*batch))


ANY_RULE = catalog.definitions["multi_tensor"] = _AnyRule()
multi_tensor_op = register(f"multi_tensor({ARGUMENTS}) -> Tensor", _implementation, _fake)
