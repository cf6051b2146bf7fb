"""`sum`, `max`, `min`, `any` and `all`: of a few values, of a vector's lanes, and over a loop."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hidet.ir.dtypes import i64
from hidet.ir.expr import Expr, Var
from hidet.ir.stmt import AssignStmt, BufferStoreStmt, DeclareStmt, SeqStmt
from hidet.ir.type import tensor_type

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._loops import WARP, Body
from hpex_hidet.script._views import new_array

WAYS = 64
"""The partial results of a parallel reduction on the CPU: enough vectors of them to hide an addition's latency."""

_NEUTRAL = {"sum": (0, 0.0), "max": (-(2**63), -math.inf), "min": (2**63 - 1, math.inf)}


def combine(name: str, a: Any, b: Any) -> Any:
    return values.add(a, b) if name == "sum" else values.extreme(name, a, b)


def of_values(name: str, items: Iterable[Any]) -> Any:
    return functools.reduce(functools.partial(combine, name), items)


def of_lanes(name: str, value: Any) -> Any:
    is_vector = values.kind(value) is values.Vector
    return values.from_header(f"reduce_lanes<script::{name.title()}>", float, value) if is_vector else value


def _neutral(name: str, kind: type) -> Expr:
    return values.convert(kind, _NEUTRAL[name][kind is not int])


def _combine_terms(name: str, total: Expr, updates: Sequence[AssignStmt | BufferStoreStmt]) -> None:
    """Each statement holds just its term until all are read, for only then is the total's kind known."""
    for update in updates:
        update.value = combine(name, total, update.value)


def _kind_of_total(updates: Sequence[AssignStmt | BufferStoreStmt]) -> type:
    return values.widest(int, *(values.kind(update.value) for update in updates))


def _term(value: Any) -> Expr:
    return values.convert(values.widest(values.kind(value), int), value)


def in_order(builder: Builder, name: str, run: Callable[[Body], None]) -> Expr:
    """`run` emits the loops, and hands each term to its argument."""
    total, updates = Var(name, i64), list[AssignStmt]()

    def accumulate(value: Any) -> None:
        updates.append(AssignStmt(total, _term(value)))
        builder.emit(updates[-1])

    with builder.block() as loops:
        run(accumulate)
    total.type = values.TYPES[kind := _kind_of_total(updates)]
    _combine_terms(name, total, updates)
    builder.emit(DeclareStmt(total, _neutral(name, kind)))
    builder.emit(SeqStmt(loops))
    return total


def of_block(builder: Builder, name: str, own: Expr) -> Expr:
    """Of one value from each thread of a GPU's block. Every thread gets the result."""
    kind, warps = values.kind(own), builder.stages[-1].threads // WARP
    of_warps, reduce = new_array(builder, "of_warps", kind, (warps,)).memory, f"script::{name.title()}, {warps}"
    return builder.declare(name, values.from_header(f"reduce_block<{reduce}>", kind, own, of_warps))


def in_parallel(builder: Builder, name: str, run: Callable[[Body, tuple[Var, int] | None], None]) -> Expr:
    """The terms are grouped in a fixed way, so the result repeats bit for bit."""
    operation = f"script::{name.title()}"
    if not builder.target.is_cpu:
        return of_block(builder, name, in_order(builder, name, lambda accumulate: run(accumulate, None)))

    partial, lane, updates = Var("partial", tensor_type(i64, [WAYS])), Var("lane", i64), list[BufferStoreStmt]()

    def accumulate(value: Any) -> None:
        updates.append(BufferStoreStmt(partial, [lane], _term(of_lanes(name, value))))
        builder.emit(updates[-1])

    with builder.block() as loops:
        run(accumulate, (lane, WAYS))
    partial.type = tensor_type(values.TYPES[kind := _kind_of_total(updates)], [WAYS])
    _combine_terms(name, partial[lane], updates)
    builder.emit(DeclareStmt(partial))
    builder.stages[-1].private_bytes += WAYS * values.TYPES[kind].nbytes
    with builder.loop(Var("way", i64), WAYS) as way:
        builder.emit(BufferStoreStmt(partial, [way], _neutral(name, kind)))
    builder.emit(SeqStmt(loops))
    return builder.declare(name, values.from_header(f"reduce_array<{operation}, {WAYS}>", kind, partial))
