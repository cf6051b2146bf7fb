"""Pooling on CUDA. A thread sums a few columns of one segment or tile, and its neighbours the rest of the row.

So rows of any mix of widths fill the warps, every access is coalesced, and no thread waits for another.
"""

import math

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.embedding.bags import Bags, key_of
from _hpex_kernels.embedding.cuda.adders import row_adder, tile_adder
from _hpex_kernels.embedding.pooling import NOBODY, Call, Pooling
from _hpex_kernels.embedding.schedule import CudaPool, PoolProblem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import script, unrolled


def _thread(schedule: CudaPool):
    return cast(blockIdx.x, i64) * schedule.threads + threadIdx.x


def _offsets_stage(pooling: Pooling, schedule: CudaPool) -> Function:
    """Finds where each row's entries start."""
    find_entry = pooling.reader.searcher(lambda bags, count, row: key_of(bags.indices[count - 1]) < row)

    @script
    def mark_rows(parameters: pooling.type):
        bags, row = Call.of(parameters).bags, _thread(schedule)
        attrs.cuda.grid_dim = ceil_div(bags.segments + 1, schedule.threads)
        attrs.cuda.block_dim = schedule.threads
        if row <= bags.segments:
            bags.offsets[row] = find_entry(row, 0, cast(bags.positions, i32) + 1, *bags)

    return mark_rows


def _tile_stage(pooling: Pooling, schedule: CudaPool, add_tile: Function, level: int) -> Function:
    lanes, size, floats = schedule.lanes, pooling.tile_size(level), Elements("float32", schedule.lanes)

    @script
    def pool_tiles(parameters: pooling.type):
        call = Call.of(parameters)
        attrs.cuda.grid_dim = ceil_div(pooling.tile_count(call.bags, level) * call.widest, schedule.threads * lanes)
        attrs.cuda.block_dim = schedule.threads
        element = _thread(schedule) * lanes
        number, column = cast(element // call.widest, i32), cast(element % call.widest, i32)
        if number < pooling.tile_count(call.bags, level):
            owner, slot = pooling.find_owner(number * size, size, *call.bags), pooling.slot(call.bags, level, number)
            if column == 0:
                call.owners[slot] = owner
            if owner != NOBODY:
                table, sums = pooling.find_table(owner, *call.bags), register_tensor(f32, [lanes])
                if column < call.bags.small("width", table):
                    for lane in unrolled(lanes):
                        sums[lane] = 0.0
                    add_tile(sums, table, owner, column, number, *parameters)
                    floats.store(call.tile_sums + slot * call.widest + column, sums)

    return pool_tiles


def _segment_stage(pooling: Pooling, schedule: CudaPool, add_segment: Function, targets: Elements) -> Function:
    """Threads go through the results table by table, so that a table's popular rows stay in the cache."""
    lanes = schedule.lanes

    def first_element(bags: Bags, table: Expr):
        return bags.field("start", table) if pooling.backward else bags.field("column", table) * bags.batch

    def first_segment(bags: Bags, table: Expr):
        return bags.field("first_row", table) if pooling.backward else table * bags.batch

    find_elements_table = pooling.reader.searcher(lambda bags, table, element: first_element(bags, table) <= element)

    @script
    def pool_segments(parameters: pooling.type):
        call = Call.of(parameters)
        attrs.cuda.grid_dim = ceil_div(call.size, schedule.threads * lanes)
        attrs.cuda.block_dim = schedule.threads
        table = find_elements_table(_thread(schedule) * lanes, 0, cast(call.bags.tables, i32), *call.bags)
        element, width = _thread(schedule) * lanes - first_element(call.bags, table), call.bags.field("width", table)
        number, column = first_segment(call.bags, table) + element // width, cast(element % width, i32)
        if element >= 0 and number < pooling.end_of(call.bags, table):
            segment, bounds, sums = cast(number, i32), register_tensor(i32, [2]), register_tensor(f32, [lanes])
            is_sound = pooling.read_bounds(bounds, table, segment, *call.bags)
            for lane in unrolled(lanes):
                sums[lane] = 0.0 if is_sound else math.nan
            add_segment(sums, table, segment, column, bounds, *parameters)
            for lane in unrolled(lanes):
                sums[lane] *= pooling.reader.share(bounds)
            targets.store(call.targets + pooling.target_of(call.bags, table, segment) + column, sums)

    return pool_segments


def pool(problem: PoolProblem, schedule: CudaPool, target: Target):
    sources, targets = Elements(problem.source, schedule.lanes), Elements(problem.target, schedule.lanes)
    pooling = Pooling(problem, schedule.tile, sources.pointer, targets.pointer)
    add_segment, add_tiles = pooling.summers(~f32, row_adder(pooling, problem, schedule), tile_adder(pooling, schedule))
    return [
        *([_offsets_stage(pooling, schedule)] if problem.backward else []),
        *(_tile_stage(pooling, schedule, add_tile, level) for level, add_tile in enumerate(add_tiles)),
        _segment_stage(pooling, schedule, add_segment, targets),
    ]
