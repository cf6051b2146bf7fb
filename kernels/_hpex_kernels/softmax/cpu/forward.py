import math

from hidet.lang import cast, f32, i32, i64, meta, register_tensor

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, FAST_DEGREE, exponential
from _hpex_kernels.lib.cpu.fp8 import elements_of
from _hpex_kernels.lib.cpu.loops import parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import add, keep_first, maximum, pin, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.row_schedule import CpuRows
from _hpex_kernels.softmax.cpu.spans import Spans
from _hpex_kernels.softmax.masking import Masking, keep_statistics
from _hpex_kernels.softmax.schedule import LONGEST_READ_AHEAD, AnyProblem, is_fast, mask_dtype

_KEPT_COLUMNS = 65536  # 256 KiB of stack


def forward(problem: AnyProblem, schedule: CpuRows, target: Target):
    lanes, ways = target.lanes, schedule.ways
    inputs, floats = elements_of(problem.input, lanes), Elements("float32", lanes)
    masks = Elements(mask_dtype(problem) or "float32", lanes)
    outputs, masking = Output(problem.output, lanes, schedule.streams_from), Masking(problem, masks.pointer)
    precision = "float16" if problem.output in FORMATS else problem.output
    exp = exponential(FAST_DEGREE if is_fast(problem) else EXACT_DEGREE[precision])
    largest, total = reduce_lanes(maximum, lanes, ways), reduce_lanes(add, lanes, ways)
    spans = Spans(masking, outputs, lanes, ways)
    keeps_in_output = problem.output == "float32" and schedule.streams_from is None
    Logits = meta.types([inputs.pointer, masks.pointer, f32])  # a row of the input, its mask and the scale

    @script
    def load_logits(
        x: inputs.pointer, mask: masks.pointer, scale: f32, column: i32, count: i32, first: i32, end: i32, is_cut: bool
    ) -> vec:
        values = inputs.load(x + column, count)
        if masking.has_mask:
            values = values * scale + masks.load(mask + column, count)
        elif masking.is_on:  # fused with the subtraction of the maximum, the product could exceed it
            values = pin(values * scale)
        if count < lanes:
            values = keep_first(values, count, -math.inf)
        return spans.hide(values, column, first, end, is_cut, -math.inf)

    @script
    def row_maximum(logits: Logits, first: i32, end: i32, width: i32) -> f32:
        """May miss a NaN, which then reaches the whole row through the sum."""
        tops = register_tensor(vec, [ways])
        for way in unrolled(ways):
            tops[way] = splat(masking.lowest_maximum)
        for way, column, count, is_cut in spans.chunks(first, end, width):
            tops[way] = maximum(tops[way], load_logits(*logits, column, count, first, end, is_cut))
        return largest(tops)

    @script
    def normalize_row(
        logits: Logits,
        y: outputs.pointer,
        statistics: ~f32,
        gain: f32,
        first: i32,
        end: i32,
        width: i32,
        next_x: inputs.pointer,
        streams: bool,
        kept: ~f32,
        keep: bool,
    ):
        """With `keep`, the exponentials wait in `kept` for their sum. Otherwise they are computed twice."""
        top, sums = row_maximum(*logits, first, end, width), register_tensor(vec, [ways])
        for way in unrolled(ways):
            sums[way] = splat(0.0)
        for way, column, count, is_cut in spans.chunks(first, end, width):
            if schedule.reads_ahead and way % 2 == 0:  # memory would otherwise idle during the exponentials
                prefetch(next_x + column)
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(y + column)
            weights = exp(load_logits(*logits, column, count, first, end, is_cut) - top)
            sums[way] += weights
            if keep:
                floats.store(kept + column, weights, count)
        share = masking.reciprocal(total(sums))
        if masking.is_scaled:
            share *= gain
        keep_statistics(statistics, share, top)
        spans.clear(y, 0, spans.floor(first), streams)
        for _, column, count, is_cut in spans.chunks(first, end, width):
            shares = splat(share)
            if keep:
                shares *= floats.load(kept + column, count)
            else:
                shares *= exp(load_logits(*logits, column, count, first, end, is_cut) - top)
            outputs.store(y + column, spans.hide(shares, column, first, end, is_cut, 0.0), count, streams)
        spans.clear(y, spans.ceiling(end), width, streams)

    @script
    def softmax(
        x: inputs.pointer,
        y: outputs.pointer,
        tensors: masking.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: masking.Scalars,
    ):
        streams = outputs.should_stream(y, rows * width)
        ahead = 1 if width <= LONGEST_READ_AHEAD // inputs.item.nbytes else 0
        for worker in parallel(workers, uneven=masking.has_spans):
            kept = register_tensor(f32, [_KEPT_COLUMNS])
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    end = masking.end(row, width, *tensors, *scalars)
                    first = masking.first(row, end, *tensors, *scalars)
                    this_x, next_x = x + row_offset(row, *x_rows), x + row_offset(row + ahead, *x_rows)
                    this_y, mask = y + cast(row, i64) * width, masking.mask(row, *tensors, *scalars)
                    scale, statistics = masking.scale(*tensors, *scalars), masking.statistics(row, *tensors, *scalars)
                    gain = masking.gain(*tensors, *scalars)
                    arguments = [this_x, mask, scale, this_y, statistics, gain, first, end, width, next_x, streams]
                    if keeps_in_output:
                        normalize_row(*arguments, this_y, True)
                    elif width <= _KEPT_COLUMNS:
                        normalize_row(*arguments, kept, True)
                    else:
                        normalize_row(*arguments, kept, False)
            outputs.finish(streams)

    return [softmax]
