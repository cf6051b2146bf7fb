"""The stages of a cast. A thread that is past the last row reads it again, so that its loads need no guards."""

from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, repeat, shared_tensor, spatial, u32
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.fp8_cast.cuda.groups import CODE_WORDS, Caster, Groups
from _hpex_kernels.fp8_cast.cuda.transposing import (
    BAND_ROWS,
    BANDS,
    TILE_ROWS,
    WARP_BANDS,
    WARP_GROUPS,
    stage_band,
    tile_writer,
)
from _hpex_kernels.fp8_cast.maths import Parameters
from _hpex_kernels.fp8_cast.schedule import GROUP, CudaRuns, CudaTiles, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.atomics import raise_to
from _hpex_kernels.lib.cuda.reduce import reduce_threads
from _hpex_kernels.lib.lanewise import larger_size, to_bits
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller, unrolled


class _Parts:
    """What both kinds of schedule are made of."""

    def __init__(self, problem: Problem, threads: int, target: Target):
        self.inputs = Groups(problem.input, problem.aligned, target)
        self.casters = [Caster(problem, copy, target) for copy in problem.copies]
        self.parameters = Parameters([caster.pointer for caster in self.casters])
        largest = reduce_threads(larger_size, threads, 1)

        @script
        def measure(top: f32, values: ~f32, count: i32) -> f32:
            if problem.amax:
                for i in unrolled(count):
                    top = larger_size(top, values[i])
            return top

        @script
        def publish(amax: ~u32, top: f32):
            if problem.amax:
                top = largest(top)
                if threadIdx.x == 0:
                    raise_to(amax, to_bits(top))

        self.measure, self.publish = measure, publish


def _by_runs(problem: Problem, schedule: CudaRuns, parts: _Parts):
    """A block takes a run of consecutive groups, which may span rows."""
    threads, groups, parameters = schedule.threads, schedule.groups, parts.parameters
    mapping = repeat(groups, 1, attrs="uu") * spatial(1, threads)

    @script
    def fp8_cast(
        x: parts.inputs.pointer,
        amax: ~u32,
        seed: ~i64,
        tensors: parameters.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: parameters.Scalars,
    ):
        attrs.cuda.grid_dim = ceil_div(rows * ceil_div(width, GROUP), groups * threads)
        attrs.cuda.block_dim = threads
        across, first = ceil_div(width, GROUP), cast(blockIdx.x, i64) * (groups * threads)
        values, codes = register_tensor(f32, [groups, GROUP]), register_tensor(u32, [CODE_WORDS])
        row, column = register_tensor(i32, [groups]), register_tensor(i32, [groups])
        for turn, thread in mapping.on(threadIdx.x):
            task = smaller(first + turn * threads + thread, rows * across - 1)
            row[turn] = 0 if rows == 1 else cast(task // across, i32)  # a dense tensor comes as one row
            column[turn] = cast(task - row[turn] * across, i32) * GROUP
            source = x + row_offset(row[turn], *x_rows) + column[turn]
            parts.inputs.load(~values[turn, 0], source, cast(width, i32) - column[turn])
        for turn, thread in mapping.on(threadIdx.x):
            if first + turn * threads + thread < rows * across:
                for n in meta.range(len(problem.copies)):
                    where = [parameters.plain(n, tensors), seed, row[turn], column[turn], width]
                    parts.casters[n].cast_group(codes, ~values[turn, 0], *where, *parameters.scale(n, tensors, scalars))
        parts.publish(amax, parts.measure(0.0, ~values[0, 0], groups * GROUP))

    return fp8_cast


def _by_tiles(problem: Problem, schedule: CudaTiles, parts: _Parts):
    threads, columns, parameters = schedule.threads, schedule.columns, parts.parameters
    # Where each copy's tile starts in shared memory, and where the last ends.
    starts = [sum(copy.transposed for copy in problem.copies[:n]) * columns * BANDS for n in range(3)]
    at_once, write_tile = threads // (columns // GROUP), tile_writer(schedule)
    warps = spatial(at_once // WARP_BANDS, columns // GROUP // WARP_GROUPS)
    mapping = repeat(BANDS // at_once, 1) * warps * spatial(WARP_BANDS, WARP_GROUPS)

    @script
    def fp8_cast(
        x: parts.inputs.pointer,
        amax: ~u32,
        seed: ~i64,
        tensors: parameters.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: parameters.Scalars,
    ):
        attrs.cuda.grid_dim = ceil_div(rows, TILE_ROWS) * ceil_div(width, columns)
        attrs.cuda.block_dim = threads
        tiles, across, largest = shared_tensor(u32, [starts[-1]]), cast(ceil_div(width, columns), i32), 0.0
        top, left = blockIdx.x // across * TILE_ROWS, blockIdx.x % across * columns
        values, codes = register_tensor(f32, [BAND_ROWS, GROUP]), register_tensor(u32, [BAND_ROWS, CODE_WORDS])
        for band, group in mapping.on(threadIdx.x):
            first_row, column = top + band * BAND_ROWS, left + group * GROUP
            if column < width:
                for i in unrolled(BAND_ROWS):
                    source = x + row_offset(smaller(first_row + i, cast(rows, i32) - 1), *x_rows) + column
                    parts.inputs.load(~values[i, 0], source, cast(width, i32) - column)
                largest = parts.measure(largest, ~values[0, 0], BAND_ROWS * GROUP)
                for n in meta.range(len(problem.copies)):
                    for i in unrolled(BAND_ROWS):
                        codes[i, 0], codes[i, 1] = u32(0), u32(0)
                        if first_row + i < rows:
                            where = [parameters.plain(n, tensors), seed, first_row + i, column, width]
                            scale = parameters.scale(n, tensors, scalars)
                            parts.casters[n].cast_group(~codes[i, 0], ~values[i, 0], *where, *scale)
                    if problem.copies[n].transposed:
                        stage_band(~tiles[starts[n]], ~codes[0, 0], band, group * GROUP)
        syncthreads()
        for n in meta.range(len(problem.copies)):
            if problem.copies[n].transposed:
                write_tile(parameters.transposed(n, tensors), ~tiles[starts[n]], top, left, rows, width)
        parts.publish(amax, largest)

    return fp8_cast


def cast_kernel(problem: Problem, schedule: CudaRuns | CudaTiles, target: Target):
    parts = _Parts(problem, schedule.threads, target)
    main = (_by_tiles if problem.transposes else _by_runs)(problem, schedule, parts)

    @script
    def clear_amax(
        x: parts.inputs.pointer,
        amax: ~u32,
        seed: ~i64,
        tensors: parts.parameters.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: parts.parameters.Scalars,
    ):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = 32
        if threadIdx.x == 0:
            amax[0] = u32(0)

    return [clear_amax, main] if problem.amax else [main]
