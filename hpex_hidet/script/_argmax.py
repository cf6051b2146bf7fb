"""`argmax` and `argmin`."""

import ast
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from hidet.ir.dtypes import i64
from hidet.ir.expr import Expr, Var
from hidet.ir.stmt import AssignStmt, BufferStoreStmt, DeclareStmt, Stmt
from hidet.ir.type import tensor_type

from hpex_hidet.script import _loops as loops
from hpex_hidet.script import _reductions as reductions
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._expressions import Expressions
from hpex_hidet.script._intrinsics import SPECIAL_FORMS
from hpex_hidet.script._reductions import WAYS
from hpex_hidet.script._terms import Terms
from hpex_hidet.script._vocabulary import argmax, argmin

_NOWHERE = 2**63 - 1


class _Leader(NamedTuple):
    """The best rank so far, and the lowest index that has it."""

    rank: Expr
    index: Expr


def _rank(name: str, term: Any) -> Expr:
    """An int that is highest for the term that wins, so that NaN and ties need no cases of their own."""
    if values.kind(term) in (bool, int):
        return values.convert(int, term if name == "argmax" else values.subtract(-1, term))
    number = values.convert(float, term)
    return values.from_header("rank_of", int, number if name == "argmax" else values.unary(ast.USub, number))


def _set(place: Expr, value: Any) -> Stmt:
    number = values.convert(int, value)
    return AssignStmt(place, number) if isinstance(place, Var) else BufferStoreStmt(place.base, place.indices, number)


def _challenge(builder: Builder, name: str, terms: Terms, leader: _Leader, item: Any) -> None:
    index = builder.settled("index", values.integer(f"the index of {name}'s loop", item))
    with terms.at(item) as term:
        if term is None and terms.has_filter:
            return
        rank, (best, lowest) = builder.declare("rank", _rank(name, term)), builder.settled("leader", tuple(leader))
        if_tied = values.select(values.less(rank, best), lowest, values.extreme("min", index, lowest))
        builder.emit(_set(leader.index, values.select(values.less(best, rank), index, if_tied)))
        builder.emit(_set(leader.rank, values.extreme("max", rank, best)))


def _new_leader(builder: Builder) -> _Leader:
    return _Leader(builder.declare("best", -(2**63)), builder.declare("lowest", _NOWHERE))


def _index_if_top(leader: _Leader, top: Expr) -> Expr:
    return values.select(values.binary(ast.Eq, leader.rank, top), leader.index, _NOWHERE)


def _among_threads(builder: Builder, loop: loops.Parallel, challenge: Callable[[_Leader, Any], None]) -> Expr:
    loop.run_inside(builder, functools.partial(challenge, own := _new_leader(builder)))
    top = reductions.of_block(builder, "max", own.rank)
    return reductions.of_block(builder, "min", _index_if_top(own, top))


def _among_lanes(builder: Builder, loop: loops.Parallel, challenge: Callable[[_Leader, Any], None]) -> Expr:
    ranks, indices = (Var(name, tensor_type(i64, [WAYS])) for name in ("ranks", "indices"))
    builder.statements += DeclareStmt(ranks), DeclareStmt(indices)
    builder.stages[-1].private_bytes += 2 * WAYS * i64.nbytes

    def over_ways(name: str, term: Callable[[_Leader], Expr]) -> Expr:
        def run(accumulate: loops.Body) -> None:
            with builder.loop(Var("way", i64), WAYS) as way:
                accumulate(term(_Leader(ranks[way], indices[way])))

        return reductions.in_order(builder, name, run)

    with builder.loop(Var("way", i64), WAYS) as way:
        builder.statements += _set(ranks[way], -(2**63)), _set(indices[way], _NOWHERE)
    lane = Var("lane", i64)
    loop.run_inside(builder, functools.partial(challenge, _Leader(ranks[lane], indices[lane])), (lane, WAYS))
    top = over_ways("max", lambda leader: leader.rank)
    return over_ways("min", lambda leader: _index_if_top(leader, top))


def _search(name: str, reader: Expressions, call: ast.Call) -> Expr:
    builder, terms = reader.builder, Terms(reader, name, call)
    if len(call.args) + len(call.keywords) > 1:
        raise Mistake(f"{name} takes only a generator")
    challenge = functools.partial(_challenge, builder, name, terms)
    if isinstance(terms.loop, loops.Parallel):
        found = (_among_lanes if builder.target.is_cpu else _among_threads)(builder, terms.loop, challenge)
    else:
        terms.for_each(functools.partial(challenge, leader := _new_leader(builder)))
        found = leader.index
    return values.select(values.less(found, _NOWHERE), found, -1)


SPECIAL_FORMS.update({function: functools.partial(_search, function.__name__) for function in (argmax, argmin)})
