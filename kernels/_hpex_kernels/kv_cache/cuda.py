"""The moves on CUDA. A task is one unit of four beams, and neighbouring threads take neighbouring units."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, i32, i64, meta, spatial, u8
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.kv_cache import maths
from _hpex_kernels.kv_cache.maths import Sizes, Steps, Timeline, beam_mover, clamped, span_sizes, span_start
from _hpex_kernels.kv_cache.schedule import BEAMS, CudaSchedule, Problem
from _hpex_kernels.lib.cuda.elements import WORDS
from _hpex_kernels.lib.rows import offset_at
from _hpex_kernels.lib.script import script

_UNITS = {**maths.INTEGERS, 16: WORDS[4]}


def _share_mover(problem: Problem, threads: int, is_interleaving: bool) -> Function:
    """A function that moves the share of the given sizes that falls to one of `workers` blocks."""
    move_unit = beam_mover(_UNITS[problem.unit])

    @script
    def move_share(
        target: ~u8, source: ~u8, sizes: Sizes, to: Steps, out_of: Steps, which: i32, worker: i64, workers: i64
    ):
        """`which` is the parents, or for interleaving the number of entries that are spread."""
        tasks = sizes[0] * sizes[1] * sizes[2]
        for turn in range(ceil_div(tasks, workers * threads)):
            for in_block in spatial(threads).on(threadIdx.x):
                task = (turn * workers + worker) * threads + in_block
                if task < tasks:
                    row = task // sizes[0]
                    index = [task - row * sizes[0], row % sizes[1], row // sizes[1]]
                    written, read = target + offset_at(index, to), source + offset_at(index, out_of)
                    if is_interleaving:  # from the last entry down, so that each is read before it is overwritten
                        for done in range(which):
                            at = (which - 1 - done) * to[3]
                            move_unit(written + BEAMS * at, read + at, to[3], to[3], maths.ALL_FROM_FIRST)
                    else:
                        move_unit(written, read, to[3], out_of[3], which)

    return move_share


def reorder(problem: Problem, schedule: CudaSchedule, target: Target):
    move_share, bound = _share_mover(problem, schedule.threads, False), i64 if problem.wide_bounds else i32

    @script
    def kv_reorder(
        result: ~u8,
        cache: ~u8,
        starts: ~bound,
        ends: ~bound,
        beam_idx: ~u8,
        batch: i64,
        sizes: Sizes,
        to: Steps,
        out_of: Steps,
        timeline: Timeline,
        workers: i64,
    ):
        attrs.cuda.grid_dim = batch * workers
        attrs.cuda.block_dim = schedule.threads
        entry, worker = blockIdx.x // workers, blockIdx.x % workers
        source = result if problem.exchanges else cache
        start = clamped(starts[entry], 0, timeline[2])
        end = clamped(ends[entry], start, timeline[2])
        for span in meta.each(maths.spans(start, end, beam_idx[entry], timeline[2], problem.exchanges)):
            written = result + span_start(entry, span[0], timeline, to)
            read = source + span_start(entry, span[0], timeline, out_of)
            shape = span_sizes(sizes, timeline, span[1] - span[0])
            move_share(written, read, *shape, *to, *out_of, span[2], worker, workers)

    return [kv_reorder]


def interleave(problem: Problem, schedule: CudaSchedule, target: Target):
    move_share = _share_mover(problem, schedule.threads, True)

    @script
    def kv_interleave(cache: ~u8, batch: i64, sizes: Sizes, steps: Steps, workers: i64):
        attrs.cuda.grid_dim = workers
        attrs.cuda.block_dim = schedule.threads
        move_share(cache, cache, *sizes, *steps, *steps, cast(batch, i32), blockIdx.x, workers)

    return [kv_interleave]
