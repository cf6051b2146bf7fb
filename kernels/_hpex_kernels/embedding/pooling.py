"""What the targets share of pooling: what a segment means in each direction, and how a long one is cut up.

The list of indices is cut into tiles, and those into large tiles. Earlier stages sum each tile that lies inside one
long segment, and note that owner. The segment then adds up its tiles, and only the loose indices at its two ends.
"""

from collections.abc import Sequence
from typing import NamedTuple

from hidet.ir.expr import Expr, logical_and
from hidet.ir.func import Function
from hidet.ir.type import BaseType
from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.embedding.bags import Bags, Reader, bag_types
from _hpex_kernels.embedding.schedule import TILES_IN_LARGE_TILE, PoolProblem
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.script import Named, larger, script, smaller

NOBODY = -1


class Call(NamedTuple):
    sources: Expr
    targets: Expr
    tile_sums: Expr
    owners: Expr
    fault: Expr
    """The CPU sets it on meeting bad indices or offsets."""
    bags: Bags
    widest: Expr
    size: Expr
    """Of `targets`."""

    @classmethod
    def of(cls, parameters: Sequence[Expr]) -> "Call":
        return cls._make([*parameters[:5], Bags(*parameters[5:-2]), *parameters[-2:]])


class Pooling:
    def __init__(self, problem: PoolProblem, tile: int, source: BaseType, target: BaseType):
        self.backward, self.tile, self.reader = problem.backward, tile, Reader(problem.bags)
        pointers = {"sources": source, "targets": target, "tile_sums": ~f32, "owners": ~i32, "fault": ~i32}
        self.type = Named(**pointers, **bag_types(problem.bags), widest=i64, size=i64)
        self.find_table = self._table_finder()
        self.read_bounds = self._own_bounds() if problem.backward else self.reader.read_bounds
        self.find_owner = self._owner_finder()

    def end_of(self, bags: Bags, table: Expr) -> Expr:
        """The first segment after the table's."""
        if self.backward:
            return bags.small("first_row", table) + bags.small("rows", table)
        return (table + 1) * cast(bags.batch, i32)

    def target_of(self, bags: Bags, table: Expr, segment: Expr) -> Expr:
        if self.backward:
            return bags.field("start", table) + (segment - bags.field("first_row", table)) * bags.field("width", table)
        return bags.pooled_at(table, segment)

    def tile_size(self, level: int) -> int:
        return self.tile * TILES_IN_LARGE_TILE**level

    def tile_count(self, bags: Bags, level: int) -> Expr:
        return bags.positions // self.tile_size(level)

    def slot(self, bags: Bags, level: int, number: Expr) -> Expr:
        """A tile's place in `owners` and `tile_sums`."""
        return cast(self.tile_count(bags, 0), i32) + number if level else number

    def _is_long(self, bounds: Sequence[Expr]) -> Expr:
        return bounds[1] - bounds[0] >= 2 * self.tile

    def _table_finder(self) -> Function:
        search = self.reader.searcher(lambda bags, table, row: bags.field("first_row", table) <= row)

        @script
        def find_table(segment: i32, parameters: self.reader.type) -> i32:
            if self.backward:
                return search(segment, 0, cast(Bags(*parameters).tables, i32), *parameters)
            return Bags(*parameters).table_of(segment)

        return find_table

    def _own_bounds(self) -> Function:
        @script
        def read_bounds(bounds: ~i32, table: i32, row: i32, parameters: self.reader.type) -> bool:
            bounds[0], bounds[1] = Bags(*parameters).offsets[row], Bags(*parameters).offsets[row + 1]
            return True

        return read_bounds

    def _owner_finder(self) -> Function:
        @script
        def find_owner(first: i32, count: i32, parameters: self.reader.type) -> i32:
            """The long segment that holds all of these positions, if there is one."""
            bags, bounds = Bags(*parameters), register_tensor(i32, [2])
            segment = self.reader.find_segment(first, 0, cast(bags.segments, i32), *bags)
            self.read_bounds(bounds, self.find_table(segment, *bags), segment, *bags)
            holds = logical_and(bounds[0] <= first, first + count <= bounds[1], self._is_long(bounds))
            return segment if holds else NOBODY

        return find_owner

    def summers(self, sums_type: BaseType, add_rows: Function, add_tiles: Function) -> tuple[Function, list[Function]]:
        """`add_segment`, and `add_tile` for each level, from two functions that add a range of positions or slots.

        All of them start with `(sums, table, segment, column)`.
        """
        tile, fan = self.tile, TILES_IN_LARGE_TILE

        @script
        def add_segment(sums: sums_type, table: i32, segment: i32, column: i32, bounds: ~i32, parameters: self.type):
            if not self._is_long(bounds):
                add_rows(sums, table, segment, column, bounds[0], bounds[1], *parameters)
                return
            first, end = ceil_div(bounds[0], tile), bounds[1] // tile
            inner_first = smaller(ceil_div(first, fan) * fan, end)
            inner_end = larger(end // fan * fan, inner_first)
            for side in range(2):
                loose = [bounds[0] if side == 0 else end * tile, first * tile if side == 0 else bounds[1]]
                add_rows(sums, table, segment, column, *loose, *parameters)
                outer = [first if side == 0 else inner_end, inner_first if side == 0 else end]
                add_tiles(sums, table, segment, column, *outer, *parameters)
            inner = [self.slot(Call.of(parameters).bags, 1, edge // fan) for edge in [inner_first, inner_end]]
            add_tiles(sums, table, segment, column, *inner, *parameters)

        def tile_adder(add: Function, count: int) -> Function:
            @script
            def add_tile(sums: sums_type, table: i32, segment: i32, column: i32, number: i32, parameters: self.type):
                add(sums, table, segment, column, number * count, (number + 1) * count, *parameters)

            return add_tile

        return add_segment, [tile_adder(add_rows, tile), tile_adder(add_tiles, fan)]
