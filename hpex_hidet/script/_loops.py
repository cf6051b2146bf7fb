"""What a kernel can loop over at run time, and how each loop is shared out on the CPU and on a GPU."""

import ast
import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from hidet.ir.dtypes import i64
from hidet.ir.expr import Div, Expr, Mod, Var
from hidet.ir.mapping import TaskMapping
from hidet.ir.stmt import AssignStmt, DeclareStmt, ReturnStmt, SeqStmt, WhileStmt
from hidet.transforms.lower_task_mapping import TaskMappingExpander

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Place, Stage, Workers
from hpex_hidet.script._errors import Mistake

Body = Callable[[Any], None]
"""Emits a loop's body, given its index or its tuple of indices."""

WARP, USUAL_THREADS, MOST_THREADS = 32, 256, 1024
_ROUNDS_APART = 2654435761
"""Keeps each stage's rounds far from the others', in the 33 bits that are stored."""


class NeedsTeam(BaseException):
    """A parallel loop holds another, or a tile. So it must be built again, with a GPU block for each worker."""

    def __init__(self, threads: int = USUAL_THREADS) -> None:
        self.threads = threads
        """For a loop that names no count."""


def ceil_div(count: Any, unit: Any) -> Any:
    return values.binary(ast.FloorDiv, values.add(count, values.subtract(unit, 1)), unit)


def product(sizes: tuple[Any, ...]) -> Any:
    return functools.reduce(values.multiply, sizes, 1)


def _unflattened(builder: Builder, position: Any, sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Nothing here is negative or zero, so C's division serves, which is quicker than Python's."""
    indices: list[Any] = []
    for size in reversed(sizes[1:]):
        position, divisor = builder.settled("position", position), values.convert(int, size)
        indices.insert(0, Mod(position, divisor))
        position = Div(position, divisor)
    return builder.settled("index", (position, *indices)[: len(sizes)])


def _counter(builder: Builder, name: str, value: Expr, limit: Any) -> Var:
    counter = builder.declare(name, value)
    builder.limits[counter] = limit
    return counter


def _own_block(builder: Builder, count: Any) -> Expr:
    """The host counts blocks with Python's numbers, and so may find more than the kernel's, on which proofs rest."""
    block = values.from_header("block", int)
    if isinstance(count, Expr):
        with builder.when(values.negation(values.less(block, count))):
            builder.emit(ReturnStmt(None))
    return block


@contextmanager
def _stage(builder: Builder, count: Any, threads: int, place: Place) -> Iterator[None]:
    builder.stages.append(stage := Stage(builder.location, count, threads))
    with builder.block() as body, builder.at(place):
        body += builder.first_tests
        if builder.is_checked:
            builder.emit(DeclareStmt(builder.round, values.convert(int, len(builder.stages) * _ROUNDS_APART)))
        yield
    stage.body = SeqStmt(body)


class Loop:
    description = "a loop"
    allows_break = False

    def run(self, builder: Builder, body: Body) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Range(Loop):
    start: Any
    stop: Any
    step: Any
    is_reversed: bool = False
    allows_break = True

    def run(self, builder: Builder, body: Body) -> None:
        builder.require_worker("a loop over a run-time range")
        start, stop, step = builder.settled("bound", (self.start, self.stop, self.step))
        if isinstance(step, Expr):
            builder.check(step, "the step of a range must not be zero")
            turns = values.subtract(0, values.binary(ast.FloorDiv, values.subtract(start, stop), step))
        else:
            turns = ceil_div(values.subtract(stop, start) if step > 0 else values.subtract(start, stop), abs(step))
        with builder.loop(Var("turn", i64), turns := builder.settled("turns", turns)) as turn:
            steps = values.subtract(values.subtract(turns, 1), turn) if self.is_reversed else turn
            body(values.add(start, values.multiply(steps, step)))


@dataclass(eq=False)
class Tasks(Loop):
    """`mapping.on(worker)`. A worker that the mapping does not have does nothing."""

    mapping: TaskMapping
    worker: Any
    is_tuple: bool = False

    def _has_worker(self, builder: Builder, worker: Any) -> Any:
        count, limit = values.plain(self.mapping.num_workers), builder.limits.get(worker)
        if isinstance(count, int) and isinstance(limit, int) and limit < count:
            raise Mistake(f"the mapping has {count} workers, and with {limit} here some tasks would never be done")
        if limit is count or (isinstance(count, int) and isinstance(limit, int) and limit == count):
            return True
        return values.both(values.less(-1, worker), values.less(worker, count))

    def run(self, builder: Builder, body: Body) -> None:
        builder.require_worker("a loop over a worker's tasks")
        worker = builder.settled("worker", values.integer("a worker", self.worker))
        self.run_if(self._has_worker(builder, worker), builder, worker, body)

    def run_if(self, condition: Any, builder: Builder, worker: Any, body: Body) -> None:
        expander, barriers = TaskMappingExpander(), builder.barriers
        (task,) = expander.visit(self.mapping, worker)
        with builder.when(condition), ExitStack() as loops:
            for loop in expander.loop_nests:
                loop.loop_var.type = i64
                loops.enter_context(builder.loop(loop.loop_var, values.plain(loop.extent), attribute=loop.attr))
            body(values.plain(task if self.is_tuple or len(task) != 1 else task[0]))
        if builder.place is Place.THREAD and condition is not True and builder.barriers != barriers:
            raise Mistake("threads that the mapping does not have would skip this loop's barrier; move it outside")


@dataclass(eq=False)
class Parallel(Loop):
    sizes: tuple[Any, ...]
    threads: int | None
    is_tuple: bool
    mapping: TaskMapping | None = None

    def _with_indices(self, builder: Builder, body: Body) -> Body:
        if self.mapping is not None:
            return lambda indices: Tasks(self.mapping, indices[0]).run_if(True, builder, indices[0], body)
        return lambda indices: body(indices if self.is_tuple else indices[0])

    def _count(self) -> Any:
        return product(tuple(values.extreme("max", size, 0) for size in self.sizes))

    def run(self, builder: Builder, body: Body) -> None:
        if builder.place is not Place.HOST:
            self.run_inside(builder, body)
        elif builder.target.is_cpu:
            self._on_cpu_threads(builder, self._with_indices(builder, body))
        else:
            accesses = len(builder.accesses)
            try:
                self._on_gpu_threads(builder, self._with_indices(builder, body), self.threads or USUAL_THREADS)
            except NeedsTeam as team:
                del builder.stages[-1], builder.accesses[accesses:]
                self._on_gpu_blocks(builder, self._with_indices(builder, body), self.threads or team.threads)

    def _limited(self, builder: Builder, indices: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = zip(indices, self.sizes, strict=True)
        counters = tuple(_counter(builder, "worker", index, size) for index, size in pairs)
        if builder.place is not Place.MEMBER:
            builder.stages[-1].workers = Workers(counters, self.sizes)
        return counters

    def _as_member(self, builder: Builder, body: Body, indices: tuple[Any, ...]) -> None:
        counters = self._limited(builder, indices[: len(self.sizes)])
        with builder.shared_among(Workers(counters, self.sizes)):
            body(counters)

    def _on_cpu_threads(self, builder: Builder, body: Body) -> None:
        """A thread takes the workers from `first` to `last`, as one inner loop for each row that they touch."""
        count, width = self._count(), self.sizes[-1] if self.sizes else 1
        with _stage(builder, count, 1, Place.WORKER), builder.repeated(count):
            with builder.block() as row:
                *outer, start = _unflattened(builder, builder.first, self.sizes or (1,))
                ends = values.subtract(width, start), values.subtract(builder.last, builder.first)
                length = builder.declare("length", values.extreme("min", *ends))
                with builder.loop(Var("step", i64), length, independent=True, turns=1) as step:
                    body(self._limited(builder, (*outer, values.add(start, step))[: len(self.sizes)]))
                builder.emit(AssignStmt(builder.first, values.add(builder.first, length)))
            builder.emit(WhileStmt(values.less(builder.first, builder.last), SeqStmt(row)))

    def _on_gpu_threads(self, builder: Builder, body: Body, threads: int) -> None:
        with _stage(builder, ceil_div(self._count(), threads), threads, Place.WORKER):
            first = values.multiply(values.from_header("block", int), threads)
            position = builder.declare("position", values.add(first, builder.thread()))
            with builder.when(values.less(position, self._count())):
                body(self._limited(builder, _unflattened(builder, position, self.sizes)))

    def _on_gpu_blocks(self, builder: Builder, body: Body, threads: int) -> None:
        with _stage(builder, self._count(), threads, Place.TEAM):
            body(self._limited(builder, _unflattened(builder, _own_block(builder, self._count()), self.sizes)))

    def run_inside(self, builder: Builder, body: Body, lane: tuple[Var, int] | None = None) -> None:
        """On the CPU, `lane` is a counter and its extent, for a last loop that takes that many workers at a time."""
        if builder.place not in (Place.WORKER, Place.TEAM):
            raise Mistake(f"parallel(...) cannot be {builder.place.value}; use range")
        if builder.place is Place.WORKER and not builder.target.is_cpu:
            raise NeedsTeam
        body, sizes = self._with_indices(builder, body), builder.settled("size", self.sizes) or (1,)
        builder.next_round()
        if builder.target.is_cpu:
            with builder.at(Place.MEMBER), ExitStack() as loops:
                outer = [loops.enter_context(builder.loop(Var("member", i64), size)) for size in sizes[:-1]]
                last = loops.enter_context(_in_lanes(builder, sizes[-1], lane))
                self._as_member(builder, body, (*outer, last))
            return
        count, threads = builder.settled("count", self._count()), builder.stages[-1].threads
        builder.barrier()
        with builder.at(Place.MEMBER), builder.loop(Var("turn", i64), ceil_div(count, threads)) as turn:
            position = builder.declare("position", values.add(values.multiply(turn, threads), builder.thread()))
            with builder.when(values.less(position, count)):
                self._as_member(builder, body, _unflattened(builder, position, sizes))
        builder.barrier()


@contextmanager
def _in_lanes(builder: Builder, size: Any, lane: tuple[Var, int] | None) -> Iterator[Expr]:
    if lane is None:
        with builder.loop(Var("member", i64), size, independent=True) as index:
            yield index
        return
    counter, ways = lane
    with builder.loop(Var("turn", i64), ceil_div(size, ways)) as turn:
        start = values.multiply(turn, ways)
        length = builder.declare("length", values.extreme("min", values.subtract(size, start), ways))
        with builder.loop(counter, length, independent=True, turns=ways):
            yield values.add(start, counter)


@dataclass(eq=False)
class Blocks(Loop):
    count: Any
    threads: int

    def run(self, builder: Builder, body: Body) -> None:
        if builder.target.is_cpu:
            raise Mistake("the CPU has no blocks; keep this body for the GPU with @kernel.cuda, or use parallel(...)")
        if builder.place is not Place.HOST:
            raise Mistake(f"blocks(...) cannot be {builder.place.value}")
        with _stage(builder, values.extreme("max", self.count, 0), self.threads, Place.THREAD):
            block = _counter(builder, "block", _own_block(builder, self.count), self.count)
            thread, stage = _counter(builder, "thread", builder.thread(), self.threads), builder.stages[-1]
            stage.workers, stage.has_blocks = Workers((block,), (self.count,)), True
            with builder.shared_among(Workers((thread,), (self.threads,))):
                body((block, thread))
