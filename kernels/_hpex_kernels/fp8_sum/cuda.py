"""Along rows, a warp takes one sum. Along columns, a thread takes those of a few neighbours."""

from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, repeat, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.fp8_sum.schedule import ALIGNMENT, CudaSchedule, Problem, piece_for
from _hpex_kernels.kernel import Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.fp8 import elements_of
from _hpex_kernels.lib.cuda.reduce import WARP, add, reduce_lanes
from _hpex_kernels.lib.script import script, smaller, unrolled


def sum_pieces(problem: Problem, schedule: CudaSchedule, target: Target):
    threads, piece, across_warp = schedule.threads, piece_for(problem.along_rows), reduce_lanes(add, WARP)
    lanes = 1 if not problem.aligned else ALIGNMENT if problem.along_rows else access_lanes(problem.input)
    team, results = (WARP, 1) if problem.along_rows else (1, lanes)
    stored = min(results, access_lanes(problem.output))
    inputs, outputs = elements_of(problem.input, lanes, target), elements_of(problem.output, stored, target)
    turns = f"u{schedule.unroll}"

    @script
    def add_up(sums: ~f32, x: inputs.pointer, accesses: i32, step: i64):
        values = register_tensor(f32, [lanes])
        for i in unrolled(results):
            sums[i] = 0.0
        for turn in repeat(accesses, attrs=turns).on(0):
            inputs.load(values, x + turn * step)
            for i in unrolled(lanes):
                sums[i % results] += values[i]

    @script
    def fp8_sum(x: inputs.pointer, y: outputs.pointer, outer: i64, length: i64, inner: i64, workers: i64):
        attrs.cuda.grid_dim = ceil_div(outer * ceil_div(length, piece) * (inner // results), threads // team)
        attrs.cuda.block_dim = threads
        pieces, across, sums = ceil_div(length, piece), inner // results, register_tensor(f32, [results])
        for in_block, member in spatial(threads // team, team).on(threadIdx.x):
            task = cast(blockIdx.x, i64) * (threads // team) + in_block
            line, first, column = task // across // pieces, task // across % pieces * piece, task % across * results
            if line < outer:
                source = x + (line * length + first) * inner + column
                count = cast(smaller(length - first, i64(piece)), i32)
                if problem.along_rows:
                    add_up(sums, source + member * lanes, ceil_div(count // lanes - member, WARP), WARP * lanes)
                    sums[0] = across_warp(sums[0])
                else:
                    add_up(sums, source, count, inner)
                if member == 0:
                    for part in unrolled(results // stored):
                        outputs.store(y + task * results + part * stored, ~sums[part * stored])

    return [fp8_sum]
