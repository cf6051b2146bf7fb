"""A worker takes whole rows. It sums one a block at a time, so that each logit comes from memory once."""

import math

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, register_tensor

from _hpex_kernels.cross_entropy import maths
from _hpex_kernels.cross_entropy.maths import GAP, Squashing
from _hpex_kernels.cross_entropy.schedule import EXPONENTIALS, LOSS, MASS, NONE, SHARE, STATISTICS, TOP, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import add, first_lane, keep_first, maximum, pin, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import log, script, smaller, unrolled
from _hpex_kernels.row_schedule import CpuRows

_BLOCK = 2048  # columns. This block and the next fit the first cache
_MAXIMA = 4  # independent ones, which hide the instruction's latency


def _on_a_scalar(function: Function) -> Function:
    @script
    def on_a_scalar(x: f32) -> f32:
        return first_lane(function(splat(x)))

    return on_a_scalar


def _totalling(problem: Problem, lanes: int):
    floats, losses, total = Elements("float32", lanes), Elements(problem.loss, lanes), reduce_lanes(add, lanes)

    @script
    def sum_of(values: ~f32, size: i64) -> f32:
        """In blocks, as one running sum would drift over millions of rows."""
        result = splat(0.0)
        for block in range(cast(ceil_div(size, _BLOCK), i32)):
            part = splat(0.0)
            for at, count in chunks(smaller(cast(size, i32) - block * _BLOCK, _BLOCK), lanes):
                part += floats.load(values + block * _BLOCK + at, count)
            result += part
        return total(~result)

    @script
    def cross_entropy_total(statistics: ~f32, loss: losses.pointer, divisor: ~f32, rows: i64, reduction: i64):
        divisor[0] = sum_of(statistics + rows * SHARE, rows)
        if reduction == NONE:
            for at, count in chunks(rows, lanes):
                losses.store(loss + at, floats.load(statistics + rows * LOSS + at, count), count)
        else:
            losses.store(loss, splat(maths.reduced(sum_of(statistics + rows * LOSS, rows), divisor[0], reduction)), 1)

    return cross_entropy_total


def build(problem: Problem, schedule: CpuRows, target: Target):
    lanes, ways, has_labels = target.lanes, schedule.ways, not problem.probabilities
    inputs, floats = Elements(problem.input, lanes), Elements("float32", lanes)
    targets, losses = Elements(problem.probabilities or "float32", lanes), Elements(problem.loss, lanes)
    outputs = Output(problem.input, lanes, schedule.streams_from)
    exp, gradient_exp = exponential(EXACT_DEGREE["float32"]), exponential(EXACT_DEGREE[problem.input])
    logit = maths.logit_function(problem, vec, exp, lambda a, b: pin(a * b))
    raise_top = maths.top_raiser(problem, _on_a_scalar(exp))
    finish, incoming = maths.finisher(problem), maths.incoming_function(problem)
    largest, total = reduce_lanes(maximum, lanes, _MAXIMA), reduce_lanes(add, lanes, ways)
    Spread = meta.types([targets.pointer, ~f32, i64, f32, f32])  # the first parameters of `spread_masses`

    @script
    def class_weights(weight: ~f32, weighted: i64, column: i32, count: i32) -> vec:
        if weighted != 0:
            return floats.load(weight + column, count)
        return splat(1.0)

    @script
    def spread_masses(
        probabilities: targets.pointer, weight: ~f32, weighted: i64, confidence: f32, even: f32, column: i32, count: i32
    ) -> vec:
        masses = splat(even)
        if not has_labels:
            masses += targets.load(probabilities + column, count) * confidence
        return masses * class_weights(weight, weighted, column, count)

    @script
    def without_padding(values: vec, count: i32, fill: f32) -> vec:
        if count < lanes:
            return keep_first(values, count, fill)
        return values

    @script
    def block_top(x: inputs.pointer, size: i32, squashing: Squashing) -> f32:
        """Scaling and capping keep the order, so only the largest needs them."""
        tops = register_tensor(vec, [_MAXIMA])
        for way in unrolled(_MAXIMA):
            tops[way] = splat(-math.inf)
        for way, column, count in chunks(size, lanes, _MAXIMA):
            tops[way] = maximum(tops[way], without_padding(inputs.load(x + column, count), count, -math.inf))
        return first_lane(logit(splat(largest(tops)), *squashing))

    @script
    def add_block(summary: ~f32, x: inputs.pointer, first: i32, size: i32, spread: Spread, squashing: Squashing):
        raise_top(summary, block_top(x + first, size, *squashing))
        sums, masses, gaps = register_tensor(vec, [ways]), register_tensor(vec, [ways]), register_tensor(vec, [ways])
        for way in unrolled(ways):
            sums[way], masses[way], gaps[way] = splat(0.0), splat(0.0), splat(0.0)
        top = summary[TOP]
        for way, at, count in chunks(size, lanes, ways):
            if schedule.reads_ahead:  # memory would otherwise idle during the exponentials
                prefetch(x + first + at + _BLOCK)
            below = logit(inputs.load(x + first + at, count), *squashing) - top
            sums[way] += without_padding(exp(below), count, 0.0)
            if problem.is_spread:
                mass = spread_masses(*spread, first + at, count)
                masses[way] += without_padding(mass, count, 0.0)
                gaps[way] -= without_padding(mass * below, count, 0.0)
        summary[EXPONENTIALS] += total(sums)
        if problem.is_spread:
            summary[MASS] += total(masses)
            summary[GAP] += total(gaps)

    @script
    def slopes(x: vec, masses: vec, top: f32, whole: f32, gain: f32, scale: f32, softcap: f32, has_mass: bool) -> vec:
        """`whole` turns an exponential into the gradient's part that comes from the softmax."""
        logits = logit(x, scale, softcap)
        gradient = gradient_exp(logits - top) * whole
        if has_mass:
            gradient -= masses * gain
        return maths.through_cap(problem, gradient, logits, softcap)

    @script
    def differentiate(
        summary: ~f32,
        x: inputs.pointer,
        dx: outputs.pointer,
        width: i32,
        label: i32,
        label_mass: f32,
        gain: f32,
        streams: bool,
        spread: Spread,
        squashing: Squashing,
    ):
        top, whole, at_label = summary[TOP], summary[MASS] / summary[EXPONENTIALS] * gain, splat(0.0)
        if has_labels:  # before the loop, which may overwrite the logit
            masses = splat(label_mass)
            if problem.is_spread:
                masses += spread_masses(*spread, label, 1)
            at_label = slopes(inputs.load(x + label, 1), masses, top, whole, gain, *squashing, True)
        for _, column, count in chunks(width, lanes, ways):
            if schedule.reads_ahead and not problem.measures:
                prefetch(x + column + _BLOCK // 4)
            masses = splat(0.0)
            if problem.is_spread:
                masses = spread_masses(*spread, column, count)
            gradient = slopes(inputs.load(x + column, count), masses, top, whole, gain, *squashing, problem.is_spread)
            outputs.store(dx + column, gradient, count, streams)
        if has_labels:
            inputs.store(dx + label, at_label, 1)

    @script
    def differentiate_target(
        summary: ~f32,
        x: inputs.pointer,
        dtarget: targets.pointer,
        width: i32,
        weight: ~f32,
        weighted: i64,
        gain: f32,
        squashing: Squashing,
    ):
        top, log_sum = summary[TOP], log(summary[EXPONENTIALS])
        for column, count in chunks(width, lanes):
            surprisals = top - logit(inputs.load(x + column, count), *squashing) + log_sum
            targets.store(dtarget + column, surprisals * class_weights(weight, weighted, column, count) * gain, count)

    @script
    def cross_entropy(
        x: inputs.pointer,
        labels: ~i64,
        probabilities: targets.pointer,
        weight: ~f32,
        statistics: ~f32,
        loss: losses.pointer,
        divisor: ~f32,
        grad: ~f32,
        dx: outputs.pointer,
        dtarget: targets.pointer,
        fault: ~i32,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        target_rows: Rows,
        grad_stride: i64,
        ignore_index: i64,
        reduction: i64,
        weighted: i64,
        wants_dtarget: i64,
        confidence: f32,
        even: f32,
        squashing: Squashing,
    ):
        streams = outputs.should_stream(dx, rows * width)
        for worker in parallel(workers, uneven=True):  # ignored rows come in runs, and take no time
            summary = register_tensor(f32, [STATISTICS])
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    this_x, this_dx = x + row_offset(row, *x_rows), dx + width * row
                    if problem.passes == "in_place":
                        this_dx = this_x
                    spread = [probabilities + row_offset(row, *target_rows), weight, weighted, confidence, even]
                    label, share, is_ignored = i64(0), 1.0, width == 0
                    if has_labels:
                        label = labels[row]
                        share, is_ignored = maths.label_weight(label, width, weight, weighted), label == ignore_index
                        if not is_ignored and not maths.is_class(label, width):
                            fault[0], is_ignored = 1, True

                    if problem.measures:
                        maths.clear(summary)
                        if not is_ignored:
                            for block in range(cast(ceil_div(width, _BLOCK), i32)):
                                size = smaller(cast(width, i32) - block * _BLOCK, _BLOCK)
                                add_block(summary, this_x, block * _BLOCK, size, *spread, *squashing)
                            label_logit = first_lane(logit(inputs.load(this_x + label, 1), *squashing))
                            finish(summary, label_logit, share, share * confidence)
                        maths.keep(statistics, summary, row, rows, is_ignored)
                    else:
                        maths.recall(summary, statistics, row, rows)

                    if problem.differentiates:
                        gain = incoming(grad, grad_stride, divisor, reduction, row)
                        if is_ignored:
                            for column, count in chunks(width, lanes):
                                outputs.store(this_dx + column, splat(0.0), count, streams)
                        else:
                            row_of = [summary, this_x, this_dx, width, label, share * confidence]
                            differentiate(*row_of, gain * squashing[0], streams, *spread, *squashing)
                        if not (has_labels or problem.measures):
                            if wants_dtarget != 0:
                                row_of = [summary, this_x, dtarget + width * row, width]
                                differentiate_target(*row_of, weight, weighted, gain * confidence, *squashing)
            outputs.finish(streams)

    return [cross_entropy, _totalling(problem, lanes)] if problem.measures else [cross_entropy]
