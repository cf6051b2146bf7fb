"""Sums of one panel of columns, held in registers while the rows stream past."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, meta, register_tensor

from _hpex_kernels.embedding.bags import is_row, place_of
from _hpex_kernels.embedding.pooling import Call, Pooling
from _hpex_kernels.embedding.schedule import PRUNED, CpuPool, PoolProblem
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import CACHE_LINE, Elements
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import prefetch, prefetch_far, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller

_SEGMENTS_AHEAD = 8

# Into the second cache, which can have more lines on their way than the first.


class Panel:
    """The code for the tables whose panels have `width` columns.

    Where a row is not a whole number of them, its last panel or last vector overlaps the one before. So only a row
    that is narrower than a vector needs partial loads.
    """

    def __init__(self, width: int, pooling: Pooling, problem: PoolProblem, schedule: CpuPool, lanes: int):
        self.width, self._pooling, self._lanes = width, pooling, lanes
        self._vectors, self._count = ceil_div(width, lanes), min(width, lanes)
        self._sources, self._floats = Elements(problem.source, lanes), Elements("float32", lanes)
        add_rows = self._row_adder(problem, schedule.ahead)
        self._add_segment, self._add_tile = pooling.summers(~vec, add_rows, self._tile_adder())

    def _start(self, vector: int, row_width: Expr) -> Expr | int:
        if vector < self._vectors - 1 or vector == 0:
            return vector * self._lanes
        return smaller(row_width, i32(self.width)) - self._lanes

    def _column(self, panel: Expr, row_width: Expr) -> Expr:
        return larger(smaller(panel * self.width, row_width - self.width), i32(0))

    def _row_adder(self, problem: PoolProblem, ahead: int) -> Function:
        sources, backward = self._sources, problem.backward
        # A row need not start where a line does, so its last element may lie in one more.
        lines = sorted({*range(0, self.width, CACHE_LINE // sources.item.nbytes), self.width - 1}) if ahead else []

        def place(index: Expr, width: Expr) -> Expr:
            return place_of(index) if backward else index * width

        @script
        def add_rows(
            sums: ~vec, table: i32, segment: i32, column: i32, first: i32, end: i32, parameters: self._pooling.type
        ):
            call = Call.of(parameters)
            width, rows = call.bags.small("width", table), call.bags.field("rows", table)
            origin = call.sources + column + (i64(0) if backward else call.bags.field("start", table))
            mine = call.bags.indices + first
            later = mine + smaller(cast(call.bags.positions, i32) - end, i32(ahead))
            for step in range(end - first):
                index, coming = cast(mine[step], i64), origin + place(cast(later[step], i64), width)
                for line in meta.each(lines):
                    prefetch_far(coming + line)
                if backward or is_row(index, rows):
                    row, scale = origin + place(index, width), 1.0
                    if problem.bags.weighted:
                        scale = call.bags.scales[first + step]
                    for v in meta.range(self._vectors):
                        sums[v] += sources.load(row + self._start(v, width), self._count) * scale
                elif index != PRUNED:
                    call.fault[0] = 1

        return add_rows

    def _tile_adder(self) -> Function:
        @script
        def add_tiles(
            sums: ~vec, table: i32, segment: i32, column: i32, first: i32, end: i32, parameters: self._pooling.type
        ):
            """A tile has another owner only if some offsets decrease, and their own bag reports that."""
            call = Call.of(parameters)
            width = call.bags.small("width", table)
            for step in range(end - first):
                row = call.tile_sums + (first + step) * call.widest + column
                for v in meta.range(self._vectors):
                    sums[v] += self._floats.load(row + self._start(v, width), self._count)

        return add_tiles

    def tile_pooler(self, level: int) -> Function:
        pooling = self._pooling

        @script
        def pool_tile(table: i32, owner: i32, number: i32, parameters: pooling.type):
            call = Call.of(parameters)
            width = call.bags.small("width", table)
            for panel in range(ceil_div(width, self.width)):
                sums, column = register_tensor(vec, [self._vectors]), self._column(panel, width)
                for v in in_registers(self._vectors):
                    sums[v] = splat(0.0)
                self._add_tile[level](sums, table, owner, column, number, *parameters)
                row = call.tile_sums + pooling.slot(call.bags, level, number) * call.widest + column
                for v in meta.range(self._vectors):
                    self._floats.store(row + self._start(v, width), sums[v], self._count)

        return pool_tile

    def segment_pooler(self, output: Output) -> Function:
        pooling, line = self._pooling, CACHE_LINE // output.pointer.base_type.nbytes
        lines = list(range(0, self.width, line))
        # Streaming is slow unless it fills whole lines. A gradient's rows follow each other, and may share one.
        stream_unit = self._lanes if pooling.backward else line

        @script
        def pool_segments(table: i32, first: i32, end: i32, may_stream: bool, parameters: pooling.type):
            call = Call.of(parameters)
            width, bounds = call.bags.small("width", table), register_tensor(i32, [2])
            offset = pooling.target_of(call.bags, table, first)
            row, pitch = call.targets + offset, pooling.target_of(call.bags, table, first + 1) - offset
            streams = may_stream and (offset | pitch | cast(width, i64)) % stream_unit == 0
            for step in range(end - first):
                if not pooling.read_bounds(bounds, table, first + step, *call.bags):
                    call.fault[0] = 1
                share = pooling.reader.share(bounds)
                for panel in range(ceil_div(width, self.width)):
                    sums, column = register_tensor(vec, [self._vectors]), self._column(panel, width)
                    for v in in_registers(self._vectors):
                        sums[v] = splat(0.0)
                    if not streams:
                        for start in meta.each(lines):
                            prefetch(row + _SEGMENTS_AHEAD * pitch + column + start)
                    self._add_segment(sums, table, first + step, column, bounds, *parameters)
                    for v in meta.range(self._vectors):
                        output.store(row + column + self._start(v, width), sums[v] * share, self._count, streams)
                row = row + pitch

        return pool_segments
