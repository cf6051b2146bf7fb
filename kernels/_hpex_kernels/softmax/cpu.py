"""Softmax on the CPU. A row comes from memory once; its later passes find it in the cache."""

import math

from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, FAST_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import add, keep_first, maximum, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.row_schedule import CpuRows
from _hpex_kernels.softmax.schedule import Problem

_KEPT_COLUMNS = 65536  # 256 KiB of stack


def forward(problem: Problem, schedule: CpuRows, target: Target):
    lanes, ways = target.lanes, schedule.ways
    inputs, floats = Elements(problem.input, lanes), Elements("float32", lanes)
    outputs = Output(problem.output, lanes, schedule.streams_from)
    exp = exponential(FAST_DEGREE if problem.fast else EXACT_DEGREE[problem.output])
    largest, total = reduce_lanes(maximum, lanes, ways), reduce_lanes(add, lanes, ways)
    keeps_in_output = problem.output == "float32" and schedule.streams_from is None

    @script
    def load_logits(x: inputs.pointer, count: i32) -> vec:
        if count < lanes:
            return keep_first(inputs.load(x, count), count, -math.inf)
        return inputs.load(x, count)

    @script
    def row_maximum(x: inputs.pointer, width: i32) -> f32:
        """May miss a NaN, which then reaches the whole row through the sum."""
        tops = register_tensor(vec, [ways])
        for way in unrolled(ways):
            tops[way] = splat(-math.inf)
        for way, column, count in chunks(width, lanes, ways):
            tops[way] = maximum(tops[way], load_logits(x + column, count))
        return largest(tops)

    @script
    def normalize_row(
        x: inputs.pointer, y: outputs.pointer, width: i32, next_x: inputs.pointer, kept: ~f32, keep: bool, streams: bool
    ):
        """With `keep`, the exponentials wait in `kept` for their sum. Otherwise they are computed twice."""
        top, sums = row_maximum(x, width), register_tensor(vec, [ways])
        for way in unrolled(ways):
            sums[way] = splat(0.0)
        for way, column, count in chunks(width, lanes, ways):
            if schedule.reads_ahead and way % 2 == 0:  # memory would otherwise idle during the exponentials
                prefetch(next_x + column)
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(y + column)
            weights = exp(load_logits(x + column, count) - top)
            sums[way] += weights
            if keep:
                floats.store(kept + column, weights, count)
        scale = 1.0 / total(sums)
        for _, column, count in chunks(width, lanes, ways):
            if keep:
                outputs.store(y + column, floats.load(kept + column, count) * scale, count, streams)
            else:
                outputs.store(y + column, exp(load_logits(x + column, count) - top) * scale, count, streams)

    @script
    def softmax(x: inputs.pointer, y: outputs.pointer, rows: i64, width: i64, workers: i64, x_rows: Rows):
        streams = outputs.should_stream(y, rows * width)
        for worker in parallel(workers):
            kept = register_tensor(f32, [_KEPT_COLUMNS])
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    this_x, next_x = x + row_offset(row, *x_rows), x + row_offset(row + 1, *x_rows)
                    this_y = y + cast(row, i64) * width
                    if keeps_in_output:
                        normalize_row(this_x, this_y, width, next_x, this_y, True, streams)
                    elif width <= _KEPT_COLUMNS:
                        normalize_row(this_x, this_y, width, next_x, kept, True, streams)
                    else:
                        normalize_row(this_x, this_y, width, next_x, kept, False, streams)
            outputs.finish(streams)

    return [softmax]


def backward(problem: Problem, schedule: CpuRows, target: Target):
    """dx = y * (grad - sum(grad * y))."""
    lanes, ways = target.lanes, schedule.ways
    inputs, outputs = Elements(problem.input, lanes), Output(problem.output, lanes, schedule.streams_from)
    total = reduce_lanes(add, lanes, ways)

    @script
    def differentiate_row(grad: inputs.pointer, y: inputs.pointer, dx: outputs.pointer, width: i32, streams: bool):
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
                prefetch(grad + width + column)
                prefetch(y + width + column)
            slopes = inputs.load(y + column, count) * (inputs.load(grad + column, count) - mean)
            outputs.store(dx + column, slopes, count, streams)

    @script
    def softmax_backward(
        grad: inputs.pointer,
        y: inputs.pointer,
        dx: outputs.pointer,
        rows: i64,
        width: i64,
        workers: i64,
        grad_rows: Rows,
        y_rows: Rows,
    ):
        streams = outputs.should_stream(dx, rows * width)
        for worker in parallel(workers):
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    this_grad, this_y = grad + row_offset(row, *grad_rows), y + row_offset(row, *y_rows)
                    if streams:  # a copy of the loop for each answer, as it is too short to hide a test
                        differentiate_row(this_grad, this_y, dx + cast(row, i64) * width, width, True)
                    else:
                        differentiate_row(this_grad, this_y, dx + cast(row, i64) * width, width, False)
            outputs.finish(streams)

    return [softmax_backward]
