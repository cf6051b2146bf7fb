"""The moves on the CPU. A task is a piece of one row, and the workers share each span evenly."""

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u8, u64

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.kv_cache import maths
from _hpex_kernels.kv_cache.maths import Sizes, Steps, Timeline, beam_mover, clamped, span_sizes, span_start
from _hpex_kernels.kv_cache.schedule import BEAMS, CpuSchedule, Problem
from _hpex_kernels.lib.cpu.loops import parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.rows import offset_at
from _hpex_kernels.lib.script import script, smaller


def _share_mover(problem: Problem, schedule: CpuSchedule, output: Output, lanes: int) -> Function:
    """A function that moves one worker's share of the given sizes."""
    piece, step, vectors = schedule.piece, schedule.step, schedule.step // (4 * lanes)
    move_vectors, move_word = beam_mover(vec, vectors), beam_mover(u64)
    move_unit = beam_mover(maths.INTEGERS[problem.unit])

    @script
    def copy_steps(target: ~f32, source: ~vec, steps: i32, streams: bool):
        for turn in range(steps):
            values = register_tensor(vec, [vectors])
            for i in meta.range(vectors):
                values[i] = source[turn * vectors + i]
            for i in meta.range(vectors):
                output.store(target + (turn * vectors + i) * lanes, values[i], lanes, streams)

    @script
    def move_bytes(target: ~u8, source: ~u8, target_gap: i64, source_gap: i64, parents: i32, count: i32, streams: bool):
        if problem.exchanges:
            for i in range(count // step):
                move_vectors(target + i * step, source + i * step, target_gap, source_gap, parents)
        else:  # one beam at a time, as their lines tend to fall in the same sets of the cache
            for beam in range(BEAMS):
                written, read = target + beam * target_gap, source + maths.parent_of(beam, parents) * source_gap
                if written != read:
                    copy_steps(cast(written, ~f32), cast(read, ~vec), count // step, streams)
        for i in range(count % step // 8):
            at = count // step * step + i * 8
            move_word(target + at, source + at, target_gap, source_gap, parents)
        for i in range(count % 8):
            at = count // 8 * 8 + i
            move_unit(target + at, source + at, target_gap, source_gap, parents)

    @script
    def move_share(
        target: ~u8,
        source: ~u8,
        sizes: Sizes,
        to: Steps,
        out_of: Steps,
        parents: i32,
        streams: bool,
        worker: i32,
        workers: i64,
    ):
        pieces = ceil_div(sizes[0], piece)
        for task in share_of(pieces * sizes[1] * sizes[2], workers).on(worker):
            first, row = task % pieces * piece, task // pieces
            index = [first, row % sizes[1], row // sizes[1]]
            if index[2] < sizes[2]:
                written, read = target + offset_at(index, to), source + offset_at(index, out_of)
                count = cast(smaller(sizes[0] - first, i64(piece)), i32)
                if problem.dense:
                    move_bytes(written, read, to[3], out_of[3], parents, count, streams)
                else:
                    for i in range(count):
                        move_unit(written + i * to[0], read + i * out_of[0], to[3], out_of[3], parents)

    return move_share


def _stream_chooser(problem: Problem, output: Output) -> Function:
    @script
    def should_stream(result: ~u8, batch: i64, sizes: Sizes) -> bool:
        floats = batch * BEAMS * sizes[0] * sizes[1] * sizes[2] * problem.unit // f32.nbytes
        return output.should_stream(cast(result, ~f32), floats)

    return should_stream


def reorder(problem: Problem, schedule: CpuSchedule, target: Target):
    output, bound = Output("float32", target.lanes, schedule.streams_from), i64 if problem.wide_bounds else i32
    move_share, should_stream = _share_mover(problem, schedule, output, target.lanes), _stream_chooser(problem, output)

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
        source = result if problem.exchanges else cache
        streams = should_stream(result, batch, *sizes)
        for worker in parallel(workers):
            for entry in range(batch):
                start = clamped(starts[entry], 0, timeline[2])
                end = clamped(ends[entry], start, timeline[2])
                turn = cast((worker + cast(entry, i64)) % workers, i32)  # or short spans would all go to the first
                for span in meta.each(maths.spans(start, end, beam_idx[entry], timeline[2], problem.exchanges)):
                    written = result + span_start(entry, span[0], timeline, to)
                    read = source + span_start(entry, span[0], timeline, out_of)
                    shape = span_sizes(sizes, timeline, span[1] - span[0])
                    move_share(written, read, *shape, *to, *out_of, span[2], streams, turn, workers)
            output.finish(streams)

    return [kv_reorder]


def interleave(problem: Problem, schedule: CpuSchedule, target: Target):
    output = Output("float32", target.lanes, schedule.streams_from)
    move_share, should_stream = _share_mover(problem, schedule, output, target.lanes), _stream_chooser(problem, output)

    @script
    def kv_interleave(cache: ~u8, batch: i64, sizes: Sizes, steps: Steps, workers: i64):
        """From the last entry down, so that each is read before it is overwritten. A worker's share never changes."""
        streams = should_stream(cache, batch, *sizes)
        for worker in parallel(workers):
            for done in range(batch):
                entry = batch - 1 - done
                written, read = cache + entry * BEAMS * steps[3], cache + entry * steps[3]
                move_share(written, read, *sizes, *steps, *steps, maths.ALL_FROM_FIRST, streams, worker, workers)
            output.finish(streams)

    return [kv_interleave]
