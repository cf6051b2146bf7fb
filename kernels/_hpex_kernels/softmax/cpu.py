"""Softmax on the CPU. A row comes from memory once; its later passes find it in the cache.

The visible span of a row is treated as a shorter row, with zeros on each side.
"""

import math

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, FAST_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import add, keep_first, maximum, pin, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.row_schedule import CpuRows
from _hpex_kernels.softmax.masking import Masking, keep_statistics
from _hpex_kernels.softmax.schedule import AnyProblem, is_fast, mask_dtype

_KEPT_COLUMNS = 65536  # 256 KiB of stack


def _hidden_clearer(outputs: Output, lanes: int) -> Function:
    @script
    def clear(y: outputs.pointer, width: i32, streams: bool):
        for column, count in chunks(width, lanes):
            outputs.store(y + column, splat(0.0), count, streams)

    @script
    def clear_hidden(y: outputs.pointer, width: i32, first: i32, end: i32, streams: bool):
        whole_vectors_start = smaller(end + (-end & (lanes - 1)), width)  # only aligned vectors can be streamed
        clear(y, first, streams)
        outputs.store(y + end, splat(0.0), whole_vectors_start - end, streams)
        clear(y + whole_vectors_start, width - whole_vectors_start, streams)

    return clear_hidden


def forward(problem: AnyProblem, schedule: CpuRows, target: Target):
    lanes, ways = target.lanes, schedule.ways
    inputs, floats = Elements(problem.input, lanes), Elements("float32", lanes)
    masks = Elements(mask_dtype(problem) or "float32", lanes)
    outputs, masking = Output(problem.output, lanes, schedule.streams_from), Masking(problem, masks.pointer)
    exp = exponential(FAST_DEGREE if is_fast(problem) else EXACT_DEGREE[problem.output])
    largest, total = reduce_lanes(maximum, lanes, ways), reduce_lanes(add, lanes, ways)
    clear_hidden = _hidden_clearer(outputs, lanes)
    keeps_in_output = problem.output == "float32" and schedule.streams_from is None

    @script
    def load_logits(x: inputs.pointer, mask: masks.pointer, scale: f32, column: i32, count: i32) -> vec:
        logits = inputs.load(x + column, count)
        if masking.has_mask:
            logits = logits * scale + masks.load(mask + column, count)
        elif masking.is_on:  # fused with the subtraction of the maximum, the product could exceed it
            logits = pin(logits * scale)
        if count < lanes:
            return keep_first(logits, count, -math.inf)
        return logits

    @script
    def row_maximum(x: inputs.pointer, mask: masks.pointer, scale: f32, width: i32) -> f32:
        """May miss a NaN, which then reaches the whole row through the sum."""
        tops = register_tensor(vec, [ways])
        for way in unrolled(ways):
            tops[way] = splat(masking.lowest_maximum)
        for way, column, count in chunks(width, lanes, ways):
            tops[way] = maximum(tops[way], load_logits(x, mask, scale, column, count))
        return largest(tops)

    @script
    def normalize_row(
        x: inputs.pointer,
        mask: masks.pointer,
        scale: f32,
        y: outputs.pointer,
        statistics: ~f32,
        width: i32,
        next_x: inputs.pointer,
        streams: bool,
        kept: ~f32,
        keep: bool,
    ):
        """With `keep`, the exponentials wait in `kept` for their sum. Otherwise they are computed twice."""
        top, sums = row_maximum(x, mask, scale, width), register_tensor(vec, [ways])
        for way in unrolled(ways):
            sums[way] = splat(0.0)
        for way, column, count in chunks(width, lanes, ways):
            if schedule.reads_ahead and way % 2 == 0:  # memory would otherwise idle during the exponentials
                prefetch(next_x + column)
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(y + column)
            weights = exp(load_logits(x, mask, scale, column, count) - top)
            sums[way] += weights
            if keep:
                floats.store(kept + column, weights, count)
        share = masking.reciprocal(total(sums))
        keep_statistics(statistics, share, top)
        for _, column, count in chunks(width, lanes, ways):
            if keep:
                outputs.store(y + column, floats.load(kept + column, count) * share, count, streams)
            else:
                outputs.store(y + column, exp(load_logits(x, mask, scale, column, count) - top) * share, count, streams)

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
        for worker in parallel(workers, uneven=masking.has_spans):
            kept = register_tensor(f32, [_KEPT_COLUMNS])
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    end = masking.end(row, width, *tensors, *scalars)
                    first = masking.first(row, end, *tensors, *scalars)
                    this_x, next_x = x + row_offset(row, *x_rows) + first, x + row_offset(row + 1, *x_rows) + first
                    this_y, mask = y + cast(row, i64) * width + first, masking.mask(row, first, *tensors, *scalars)
                    scale, statistics = masking.scale(tensors, scalars), masking.statistics(row, *tensors, *scalars)
                    arguments = [this_x, mask, scale, this_y, statistics, end - first, next_x, streams]
                    if keeps_in_output:
                        normalize_row(*arguments, this_y, True)
                    elif end - first <= _KEPT_COLUMNS:
                        normalize_row(*arguments, kept, True)
                    else:
                        normalize_row(*arguments, kept, False)
                    if masking.has_spans:
                        clear_hidden(this_y - first, width, first, end, streams)
            outputs.finish(streams)

    return [softmax]


def backward(problem: AnyProblem, schedule: CpuRows, target: Target):
    """dx = scale * y * (grad - sum(grad * y))."""
    lanes, ways = target.lanes, schedule.ways
    inputs, outputs = Elements(problem.input, lanes), Output(problem.output, lanes, schedule.streams_from)
    total, clear_hidden = reduce_lanes(add, lanes, ways), _hidden_clearer(outputs, lanes)
    masking = Masking(problem)

    @script
    def differentiate_row(
        grad: inputs.pointer, y: inputs.pointer, dx: outputs.pointer, scale: f32, width: i32, step: i32, streams: bool
    ):
        """The next row is likely to be `step` items on."""
        products = register_tensor(vec, [ways])
        for way in unrolled(ways):
            products[way] = splat(0.0)
        for way, column, count in chunks(width, lanes, ways):
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(dx + column)
            products[way] += inputs.load(grad + column, count) * inputs.load(y + column, count)
        mean = total(products)
        for way, column, count in chunks(width, lanes, ways):
            if schedule.reads_ahead and way % 2 == 0:
                prefetch(grad + step + column)
                prefetch(y + step + column)
            slopes = inputs.load(y + column, count) * ((inputs.load(grad + column, count) - mean) * scale)
            outputs.store(dx + column, slopes, count, streams)

    @script
    def softmax_backward(
        grad: inputs.pointer,
        y: inputs.pointer,
        dx: outputs.pointer,
        tensors: masking.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        grad_rows: Rows,
        y_rows: Rows,
        scalars: masking.Scalars,
    ):
        streams = outputs.should_stream(dx, rows * width)
        for worker in parallel(workers, uneven=masking.has_spans):
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    end = masking.end(row, width, *tensors, *scalars)
                    first = masking.first(row, end, *tensors, *scalars)
                    this_grad, this_y = grad + row_offset(row, *grad_rows), y + row_offset(row, *y_rows)
                    this_dx, scale = dx + cast(row, i64) * width, masking.scale(tensors, scalars)
                    arguments = [this_grad + first, this_y + first, this_dx + first, scale, end - first, width]
                    if streams:  # a copy of the loop for each answer, as it is too short to hide a test
                        differentiate_row(*arguments, True)
                    else:
                        differentiate_row(*arguments, False)
                    if masking.has_spans:
                        clear_hidden(this_dx, width, first, end, streams)
            outputs.finish(streams)

    return [softmax_backward]
