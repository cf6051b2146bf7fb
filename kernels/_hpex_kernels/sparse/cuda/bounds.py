"""Checking bags of indices. The repaired offsets are a running maximum, and so a scan."""

from hidet.ir.expr import Expr, if_then_else
from hidet.lang import attrs, cast, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.atomics import add_to_long
from _hpex_kernels.lib.cuda.reduce import WARP, add, reduce_lanes
from _hpex_kernels.lib.script import larger, script, unrolled
from _hpex_kernels.sparse.cuda.scan import Scan
from _hpex_kernels.sparse.cuda.walk import Walk, chunk_mover
from _hpex_kernels.sparse.maths import INDEX, clamped, double_counts, is_bad_index
from _hpex_kernels.sparse.schedule import CHUNK, Bounds, CudaSchedule

_sum_lanes = reduce_lanes(add, WARP, i32)


@script
def _report(faults: ~i64, found: i32):
    total = _sum_lanes(found)
    if threadIdx.x % WARP == 0 and total > 0:
        add_to_long(faults, total)


def _term(offsets: Expr, bag: Expr, bags: Expr, size: Expr) -> Expr:
    return if_then_else(bag < bags, clamped(offsets[bag], size), cast(size, i32))


def check(problem: Bounds, schedule: CudaSchedule, target: Target):
    height, index, offset = (INDEX[name] for name in problem)
    scan, walk, move_chunk = Scan(larger, schedule), Walk(i32, schedule), chunk_mover(index)

    @script
    def fold_offsets(
        rows: ~height,
        indices: ~index,
        offsets: ~offset,
        faults: ~i64,
        starts: ~i32,
        partials: ~i32,
        tables: i64,
        batch: i64,
        size: i64,
        repairs: i64,
        workers: i64,
    ):
        attrs.cuda.grid_dim = workers
        attrs.cuda.block_dim = schedule.threads
        bags = tables * batch
        if blockIdx.x == 0 and threadIdx.x == 0:
            faults[0] = if_then_else(bags > 0, -double_counts(offsets, bags, size), i64(0))
        turns, reached = scan.turns(bags + 1, workers), 0
        for turn in range(turns):
            for i in unrolled(CHUNK):
                value = _term(offsets, scan.first_item(turn, turns) + i, bags, size)
                reached = larger(reached, value)
        scan.publish(partials, reached)

    @script
    def scan_offsets(
        offsets: ~offset,
        faults: ~i64,
        starts: ~i32,
        partials: ~i32,
        tables: i64,
        batch: i64,
        size: i64,
        repairs: i64,
        workers: i64,
    ):
        attrs.cuda.grid_dim = workers
        attrs.cuda.block_dim = schedule.threads
        values, befores = register_tensor(i32, [CHUNK]), register_tensor(i32, [CHUNK])
        bags, found = cast(tables * batch, i32), 0
        turns, carry = scan.turns(bags + 1, workers), scan.before_block(partials)
        for turn in range(turns):
            first = scan.first_item(turn, turns)
            for i in unrolled(CHUNK):
                values[i] = _term(offsets, first + i, bags, size)
            scan.before_items(befores, values, ~carry)
            for i in unrolled(CHUNK):
                bag, reached = first + i, larger(befores[i], values[i])
                if bag <= bags and offsets[bag] != reached:
                    found += 1
                    if repairs != 0:
                        offsets[bag] = reached
                if bag <= bags and bag % cast(batch, i32) == 0:
                    starts[bag // cast(batch, i32)] = reached
        _report(faults, found)

    @script
    def check_indices(rows: ~height, indices: ~index, faults: ~i64, starts: ~i32, tables: i64, size: i64, repairs: i64):
        attrs.cuda.grid_dim = walk.blocks(size)
        attrs.cuda.block_dim = schedule.threads
        table_of, values, found = register_tensor(i32, walk.shape), register_tensor(index, walk.shape), 0
        for chunk in unrolled(schedule.chunks):  # the search overlaps with these loads
            place = indices + walk.position(chunk)
            move_chunk(~values[chunk, 0], place, place, size - walk.position(chunk))
        walk.find(table_of, starts, tables, size)
        for chunk, i in unrolled(*walk.shape):
            position = walk.position(chunk) + i
            if starts[0] <= position < size and is_bad_index(values[chunk, i], rows[table_of[chunk, i]]):
                found += 1
                if repairs != 0:
                    indices[position] = 0
        _report(faults, found)

    return [fold_offsets, scan_offsets, check_indices]
