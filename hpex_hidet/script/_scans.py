"""`scan`: a loop whose every turn gets the running total of a generator's terms."""

import ast
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hidet.ir.dtypes import i64
from hidet.ir.expr import Expr, Var
from hidet.ir.stmt import AssignStmt, BufferStoreStmt, DeclareStmt, SeqStmt

from hpex_hidet.script import _loops as loops
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Place, Workers
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._expressions import Expressions
from hpex_hidet.script._intrinsics import INTRINSICS, SPECIAL_FORMS
from hpex_hidet.script._loops import WARP
from hpex_hidet.script._terms import Terms
from hpex_hidet.script._views import new_array
from hpex_hidet.script._vocabulary import scan

_OPERATORS: dict[Any, Callable[[Any, Any], Any]] = {operator.add: values.add, operator.mul: values.multiply}


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


class _Total:
    """A variable for a term, or for each number of a tuple."""

    def __init__(self, builder: Builder, term: Any) -> None:
        kinds = [values.widest(int, values.kind(part)) for part in _parts(term)]
        if values.Vector in kinds:
            raise Mistake("a scan's terms are numbers or tuples of them, got a vector")
        self._builder, self._is_tuple = builder, isinstance(term, tuple)
        self.parts = tuple(Var("total", values.TYPES[kind]) for kind in kinds)

    def declare(self) -> None:
        self._builder.statements += [DeclareStmt(part, values.convert(values.kind(part), 0)) for part in self.parts]

    def shaped(self, parts: Any) -> Any:
        """As the user's term is, and as the parts are now."""
        settled = tuple(self._builder.declare("part", part) for part in parts)
        return settled if self._is_tuple else settled[0]

    def assign(self, value: Any) -> None:
        if isinstance(value, tuple) != self._is_tuple or len(_parts(value)) != len(self.parts):
            raise Mistake(f"combine must return as many numbers as a term has, got {values.describe(value)}")
        for part, new in zip(self.parts, self._builder.settled("new", _parts(value)), strict=True):
            if values.widest(kind := values.kind(part), values.kind(new)) is not kind:
                raise Mistake(f"the term is an int, and combine gives {values.describe(new)}; make the term a float")
            self._builder.emit(AssignStmt(part, values.convert(kind, new)))


@dataclass(eq=False)
class Scan(loops.Loop):
    terms: Terms
    combine: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        self.allows_break = isinstance(self.terms.loop, loops.Range)

    def run(self, builder: Builder, body: loops.Body) -> None:
        if isinstance(self.terms.loop, loops.Parallel) and not builder.target.is_cpu:
            self._in_a_block(builder, self.terms.loop, body)
        else:
            self._in_order(builder, body)

    def _in_order(self, builder: Builder, body: loops.Body) -> None:
        has_begun, totals = builder.declare("has_begun", False), list[_Total]()

        def turn(item: Any) -> None:
            with self.terms.at(item) as term:
                totals.append(total := _Total(builder, term))
                term = builder.settled("term", term)
                with builder.when(has_begun):
                    total.assign(self.combine(total.shaped(total.parts), term))
                with builder.when(values.negation(has_begun)):
                    total.assign(term)
            builder.emit(AssignStmt(has_begun, values.convert(bool, True)))
            body((item, total.shaped(total.parts)))

        with builder.block() as turns:
            self.terms.for_each(turn)
        for total in totals:
            total.declare()
        builder.emit(SeqStmt(turns))

    def _in_a_block(self, builder: Builder, loop: loops.Parallel, body: loops.Body) -> None:
        """The block takes a term for each thread at a time."""
        if builder.place is not Place.TEAM:
            loop.run_inside(builder, body)  # which raises, to refuse this place or to ask for a block
        threads, count = builder.stages[-1].threads, builder.settled("count", loop.sizes[0])
        builder.next_round()
        builder.barrier()
        with builder.at(Place.MEMBER), builder.loop(Var("turn", i64), loops.ceil_div(count, threads)) as turn:
            index = builder.declare("position", values.add(values.multiply(turn, threads), builder.thread()))
            item, is_inside = (index,) if loop.is_tuple else index, values.less(index, count)
            members = Workers((index,), (count,))
            with (
                builder.block() as reading,
                builder.when(is_inside),
                builder.shared_among(members),
                self.terms.at(item) as term,
            ):
                (total := _Total(builder, term)).assign(term)
            total.declare()
            builder.statements += reading
            self._within_warps(builder, total, is_inside)
            self._across_warps(builder, total, is_inside, turn)
            with builder.when(is_inside), builder.shared_among(members):
                body((item, total.shaped(total.parts)))
        builder.barrier()

    def _prepend(self, total: _Total, earlier: Any) -> None:
        total.assign(self.combine(total.shaped(earlier), total.shaped(total.parts)))

    def _within_warps(self, builder: Builder, total: _Total, is_inside: Expr) -> None:
        with builder.loop(Var("step", i64), WARP.bit_length() - 1) as step:
            distance = builder.declare("distance", values.binary(ast.LShift, 1, step))
            shuffles = (values.from_header("shuffle_up", values.kind(part), part, distance) for part in total.parts)
            earlier = builder.settled("earlier", tuple(shuffles))
            with builder.when(values.both(is_inside, values.binary(ast.LtE, distance, _lane(builder)))):
                self._prepend(total, earlier)

    def _across_warps(self, builder: Builder, total: _Total, is_inside: Expr, turn: Var) -> None:
        """Slot 0 has the total of the earlier turns, and each warp's total follows."""
        threads, warp = builder.stages[-1].threads, values.binary(ast.FloorDiv, builder.thread(), WARP)
        shape = (1 + threads // WARP,)
        slots = [new_array(builder, "slots", values.kind(part), shape, is_shared=True).memory for part in total.parts]

        def publish(condition: Expr, slot: Any) -> None:
            with builder.when(condition):
                for memory, part in zip(slots, total.parts, strict=True):
                    builder.emit(BufferStoreStmt(memory, [values.convert(int, slot)], part))

        publish(values.binary(ast.Eq, _lane(builder), WARP - 1), values.add(warp, 1))
        builder.barrier()
        with builder.when(is_inside), builder.loop(Var("back", i64), values.add(warp, values.less(0, turn))) as back:
            self._prepend(total, [memory[values.subtract(warp, back)] for memory in slots])
        builder.barrier()
        publish(values.binary(ast.Eq, builder.thread(), threads - 1), 0)


def _lane(builder: Builder) -> Expr:
    return values.binary(ast.Mod, builder.thread(), WARP)


def _combiner(reader: Expressions, combine: Any = operator.add) -> Callable[[Any, Any], Any]:
    if values.is_number(combine) or isinstance(combine, str):
        raise Mistake(f"combine must be a function of two totals, such as max, got {values.describe(combine)}")
    if combine in _OPERATORS:
        return _OPERATORS[combine]
    if combine in INTRINSICS:
        return lambda a, b: INTRINSICS[combine](reader.builder, a, b)
    return lambda a, b: values.plain(reader.call(combine, (a, b), {}))


def _scan(reader: Expressions, call: ast.Call) -> Scan:
    loop = (terms := Terms(reader, "scan", call)).loop
    is_line = isinstance(loop, loops.Parallel) and len(loop.sizes) == 1 and loop.mapping is None
    if terms.has_filter or not (is_line or isinstance(loop, loops.Range)):
        raise Mistake("scan's generator must loop over parallel(n) or a range, with no `if`")
    others = [*call.args[1:], *(keyword.value for keyword in call.keywords)]
    if len(others) > 1 or any(keyword.arg != "combine" for keyword in call.keywords):
        raise Mistake("scan takes a generator, and optionally `combine`")
    return Scan(terms, _combiner(reader, *reader.visit_all(others)))


SPECIAL_FORMS[scan] = _scan
