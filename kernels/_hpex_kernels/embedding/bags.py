"""Reading tables, offsets and indices. Nothing that the last two hold is trusted."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import BaseType, data_type
from hidet.lang import cast, f32, i32, i64, u64

from _hpex_kernels.embedding.schedule import KEY_SHIFT, BagProblem, Record
from _hpex_kernels.lib.script import Named, larger, script


class Bags(NamedTuple):
    """The parameters that every stage takes."""

    records: Expr
    indices: Expr
    offsets: Expr
    scales: Expr
    tables: Expr
    singles: Expr
    """How many of the tables take one index a bag."""
    batch: Expr
    segments: Expr
    positions: Expr
    """How many indices there are."""
    pitch: Expr
    """The width of the output."""

    def field(self, name: str, table: Expr) -> Expr:
        return self.records[cast(table, i64) * len(Record._fields) + Record._fields.index(name)]

    def small(self, name: str, table: Expr) -> Expr:
        """A field that fits 32 bits."""
        return cast(self.field(name, table), i32)

    def index_at(self, position: Expr) -> Expr:
        return cast(self.indices[position], i64)

    def offset(self, segment: Expr) -> Expr:
        return cast(self.offsets[segment], i64)

    def table_of(self, bag: Expr) -> Expr:
        return bag // cast(self.batch, i32)

    def pooled_at(self, table: Expr, bag: Expr) -> Expr:
        """Where the bag's sums start in the output."""
        return (bag - table * self.batch) * self.pitch + self.field("column", table)


def bag_types(problem: BagProblem) -> dict[str, BaseType]:
    pointers = ~i64, ~data_type(problem.indices), ~data_type(problem.offsets), ~f32
    return dict(itertools.zip_longest(Bags._fields, pointers, fillvalue=i64))


def is_row(index: Expr, rows: Expr) -> Expr:
    return cast(index, u64) < cast(rows, u64)


def key_of(entry: Expr) -> Expr:
    return cast(entry >> KEY_SHIFT, i32)


def place_of(entry: Expr) -> Expr:
    return entry & i64((1 << KEY_SHIFT) - 1)


class Reader:
    """The functions that take `Bags`, whose parameter has the type `type`."""

    def __init__(self, problem: BagProblem):
        self.problem, self.type = problem, Named(**bag_types(problem))
        self.find_segment = self.searcher(lambda bags, segment, position: bags.offset(segment) <= position)

        @script
        def read_bounds(bounds: ~i32, table: i32, bag: i32, parameters: self.type) -> bool:
            """Whether the bag's offsets are sound. If they are not, it has no indices."""
            bags = Bags(*parameters)
            start, end = bags.offset(bag), bags.offset(bag + 1)
            is_sound = (0 <= start <= end and end <= bags.positions) or bags.singles == bags.tables
            if bags.field("single", table) >= 0:
                start, end = cast(bag, i64), cast(bag + 1, i64)
            bounds[0], bounds[1] = cast(start if is_sound else i64(0), i32), cast(end if is_sound else i64(0), i32)
            return is_sound

        self.read_bounds = read_bounds

    def searcher(self, has_begun: Callable[[Bags, Expr, Expr], Expr]) -> Function:
        """`search(value, low, high, *bags)`: the last item below `high` that has begun by `value`, or else `low`.

        A larger value never gives an earlier item, even if the items are out of order.
        """

        @script
        def search(value: i64, low: i32, high: i32, parameters: self.type) -> i32:
            while low + 1 < high:
                middle = low + (high - low) // 2
                is_early = has_begun(Bags(*parameters), middle, value)
                low, high = middle if is_early else low, high if is_early else middle
            return low

        return search

    def share(self, bounds: Sequence[Expr]) -> Expr:
        """What the sum of a bag is multiplied by."""
        return f32(1.0) / cast(larger(bounds[1] - bounds[0], i32(1)), f32) if self.problem.mean else f32(1.0)

    @staticmethod
    def single_slot(bags: Bags, table: Expr, bag: Expr) -> Expr:
        """An index's entry has its position. A single's comes after those, as a pooled bag may use its index too."""
        return cast(bags.positions + (bags.field("single", table) - table) * bags.batch + bag, i32)


def entry_writers(reader: Reader) -> tuple[list[BaseType], Function, Function]:
    """The types of an entry's two outputs, and functions that write one. Without a row its key is `rows`, the last."""
    problem = reader.problem

    @script
    def write_blank(slot: i32, rows: i64, entries: ~i64, scales: ~f32):
        entries[slot] = rows << KEY_SHIFT
        if problem.weighted or problem.mean:
            scales[slot] = 0.0

    @script
    def write_entry(
        slot: i32,
        table: i32,
        bag: i32,
        position: i32,
        share: f32,
        rows: i64,
        entries: ~i64,
        scales: ~f32,
        parameters: reader.type,
    ):
        bags = Bags(*parameters)
        index = bags.index_at(position)
        key = bags.field("first_row", table) + index if is_row(index, bags.field("rows", table)) else rows
        entries[slot] = key << KEY_SHIFT | bags.pooled_at(table, bag)
        if problem.weighted:
            scales[slot] = share * bags.scales[position]
        elif problem.mean:
            scales[slot] = share

    return [~i64, ~f32], write_blank, write_entry
