"""A thread's sums of a few neighbouring columns, over a range of rows."""

import math
from collections.abc import Callable

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.embedding.bags import is_row, place_of
from _hpex_kernels.embedding.pooling import Call, Pooling
from _hpex_kernels.embedding.schedule import PRUNED, CudaPool, PoolProblem
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import script, smaller, unrolled

# In place of a row's offset: it adds nothing, or it makes the sum NaN.
_ABSENT, _BAD = i64(-1), i64(-2)

Locate = Callable[[Call, Expr, Expr, Expr], Expr]
"""From a call, a table, a segment and a position to the offset of the row there."""


def _adder(
    pooling: Pooling, schedule: CudaPool, elements: Elements, memory: str, locate: Locate, weighted: bool = False
) -> Function:
    lanes = schedule.lanes

    def batch_adder(depth: int) -> Function:
        @script
        def add_batch(
            sums: ~f32, table: i32, segment: i32, column: i32, first: i32, end: i32, parameters: pooling.type
        ):
            """Every load is made, from the first element if need be, so that no branch comes between them."""
            call, places, values = (
                Call.of(parameters),
                register_tensor(i64, [depth]),
                register_tensor(f32, [depth, lanes]),
            )
            for i in unrolled(depth):
                place = locate(call, table, segment, smaller(first + i, end - 1))
                places[i] = place if first + i < end else _ABSENT
            for i in unrolled(depth):
                elements.load(~values[i, 0], getattr(call, memory) + (places[i] + column if places[i] >= 0 else i64(0)))
            for i in unrolled(depth):
                scale, stand_in = 1.0, 0.0 if places[i] == _ABSENT else math.nan
                if weighted:
                    scale = call.bags.scales[smaller(first + i, end - 1)]
                for lane in unrolled(lanes):
                    sums[lane] += values[i, lane] * scale if places[i] >= 0 else stand_in

        return add_batch

    add_several, add_one = batch_adder(schedule.depth), batch_adder(1)

    @script
    def add_range(sums: ~f32, table: i32, segment: i32, column: i32, first: i32, end: i32, parameters: pooling.type):
        while first + 1 < end:
            add_several(sums, table, segment, column, first, end, *parameters)
            first += schedule.depth
        if first < end:  # all that a one-hot feature runs
            add_one(sums, table, segment, column, first, end, *parameters)

    return add_range


def row_adder(pooling: Pooling, problem: PoolProblem, schedule: CudaPool) -> Function:
    def locate(call: Call, table: Expr, segment: Expr, position: Expr) -> Expr:
        bags, index = call.bags, call.bags.index_at(position)
        if problem.backward:
            return place_of(index)
        place = bags.field("start", table) + cast(cast(index, i32), i64) * bags.small("width", table)
        outside = if_then_else(index == PRUNED, _ABSENT, _BAD)
        return if_then_else(is_row(index, bags.field("rows", table)), place, outside)

    return _adder(pooling, schedule, Elements(problem.source, schedule.lanes), "sources", locate, problem.bags.weighted)


def tile_adder(pooling: Pooling, schedule: CudaPool) -> Function:
    def locate(call: Call, table: Expr, segment: Expr, slot: Expr) -> Expr:
        """A tile has another owner only if some offsets decrease."""
        return if_then_else(call.owners[slot] == segment, slot * call.widest, _BAD)

    return _adder(pooling, schedule, Elements("float32", schedule.lanes), "tile_sums", locate)
