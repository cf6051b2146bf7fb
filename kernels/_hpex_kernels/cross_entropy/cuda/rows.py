"""Some threads share a row. Each sums its chunks against its own largest logit so far, so a row is read once."""

from hidet.ir.expr import if_then_else
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, u32
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.cross_entropy import maths
from _hpex_kernels.cross_entropy.maths import GAP, Squashing
from _hpex_kernels.cross_entropy.schedule import EXPONENTIALS, LOSS, MASS, NONE, SHARE, STATISTICS, TOP, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import fast_exp, maximum, precise_exp, rounded_product
from _hpex_kernels.lib.cuda.reduce import add, reduce_threads
from _hpex_kernels.lib.cuda.row_reader import RowReader
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import log, script, unrolled
from _hpex_kernels.row_schedule import CudaRows

_TOTALLING_THREADS = 512


def _totalling(problem: Problem):
    """One block, so that the order of the sum is fixed."""
    losses, total = Elements(problem.loss, 1), reduce_threads(add, _TOTALLING_THREADS, 1)

    @script
    def cross_entropy_total(statistics: ~f32, loss: losses.pointer, divisor: ~f32, rows: i64, reduction: i64):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = _TOTALLING_THREADS
        result, shares = 0.0, 0.0
        for turn in range(cast(ceil_div(rows, _TOTALLING_THREADS), i32)):
            row = turn * _TOTALLING_THREADS + threadIdx.x
            if row < rows:
                result += statistics[rows * LOSS + row]
                shares += statistics[rows * SHARE + row]
        result, shares = total(result), total(shares)
        if threadIdx.x == 0:
            divisor[0] = shares
            if reduction != NONE:
                result = maths.reduced(result, shares, reduction)
                losses.store(loss, ~result)

    return cross_entropy_total


def build(problem: Problem, schedule: CudaRows, target: Target):
    lanes, has_labels, tile = schedule.lanes, not problem.probabilities, RowTile(schedule, problem.capacity)
    inputs, floats = Elements(problem.input, lanes), Elements("float32", lanes)
    targets, losses = Elements(problem.probabilities or "float32", lanes), Elements(problem.loss, 1)
    one_input, reader = Elements(problem.input, 1), RowReader(tile, inputs, None if has_labels else targets)
    exp = precise_exp if problem.input == "float32" else fast_exp
    logit, raise_top = maths.logit_function(problem, f32, exp, rounded_product), maths.top_raiser(problem, exp)
    finish, incoming = maths.finisher(problem), maths.incoming_function(problem)
    largest, total = tile.reducer(maximum), tile.reducer(add)
    Row = meta.types([inputs.pointer, targets.pointer])
    Spread = meta.types([~f32, i64, f32, f32])  # the last parameters of `spread_masses`

    @script
    def load_weights(weights: ~f32, column: i32, weight: ~f32, weighted: i64):
        for i in unrolled(lanes):
            weights[i] = 1.0
        if weighted != 0:
            floats.load(weights, weight + column)

    @script
    def spread_masses(masses: ~f32, column: i32, weight: ~f32, weighted: i64, confidence: f32, even: f32):
        """`masses` comes with the probabilities, if there are any."""
        weights = register_tensor(f32, [lanes])
        load_weights(weights, column, weight, weighted)
        for i in unrolled(lanes):
            if has_labels:
                masses[i] = even * weights[i]
            else:
                masses[i] = (masses[i] * confidence + even) * weights[i]

    @script
    def unpack(logits: ~f32, masses: ~f32, packed: ~u32, slot: i32, column: i32, spread: Spread, squashing: Squashing):
        for i in unrolled(lanes):
            masses[i] = 0.0
        reader.unpack(logits, masses, packed, slot)
        for i in unrolled(lanes):
            logits[i] = logit(logits[i], *squashing)
        if problem.is_spread:
            spread_masses(masses, column, *spread)

    @script
    def summarize(summary: ~f32, row: Row, end: i32, spread: Spread, squashing: Squashing):
        """The whole block must call it."""
        packed, logits, masses = reader.registers(), register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        maths.clear(summary)
        for start in tile.batches(0, end):
            reader.fetch(packed, *row, start, 0, end)
            for slot, column in tile.chunks(end, start):
                unpack(logits, masses, packed, slot, column, *spread, *squashing)
                top, exponentials = summary[TOP], 0.0
                for i in unrolled(lanes):
                    top = maximum(top, logits[i])
                raise_top(summary, top)
                for i in unrolled(lanes):
                    exponentials += exp(logits[i] - top)
                    if problem.is_spread:
                        summary[MASS] += masses[i]
                        summary[GAP] += masses[i] * (top - logits[i])
                summary[EXPONENTIALS] += exponentials
        raise_top(summary, largest(summary[TOP]))
        summary[EXPONENTIALS] = total(summary[EXPONENTIALS])
        if problem.is_spread:
            summary[MASS], summary[GAP] = total(summary[MASS]), total(summary[GAP])

    @script
    def differentiate(
        summary: ~f32,
        row: Row,
        dx: inputs.pointer,
        end: i32,
        label: i32,
        label_mass: f32,
        gain: f32,
        spread: Spread,
        squashing: Squashing,
    ):
        packed, values, masses = reader.registers(), register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        whole = summary[MASS] / summary[EXPONENTIALS] * gain
        for start in tile.batches(0, end):
            reader.fetch(packed, *row, start, 0, end)
            for slot, column in tile.chunks(end, start):
                unpack(values, masses, packed, slot, column, *spread, *squashing)
                for i in unrolled(lanes):
                    gradient = exp(values[i] - summary[TOP]) * whole
                    if problem.is_spread:
                        gradient -= masses[i] * gain
                    if has_labels:
                        gradient -= if_then_else(label - column == i, label_mass * gain, 0.0)
                    values[i] = maths.through_cap(problem, gradient, values[i], squashing[1])
                inputs.store(dx + column, values)

    @script
    def differentiate_target(
        summary: ~f32,
        x: inputs.pointer,
        dtarget: targets.pointer,
        end: i32,
        weight: ~f32,
        weighted: i64,
        gain: f32,
        squashing: Squashing,
    ):
        values, weights = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        log_sum = log(summary[EXPONENTIALS])
        for start in tile.batches(0, end):
            for _, column in tile.chunks(end, start):
                inputs.load(values, x + column)
                load_weights(weights, column, weight, weighted)
                for i in unrolled(lanes):
                    values[i] = (summary[TOP] - logit(values[i], *squashing) + log_sum) * weights[i] * gain
                targets.store(dtarget + column, values)

    @script
    def zero(dx: inputs.pointer, end: i32):
        zeros = register_tensor(f32, [lanes])
        for i in unrolled(lanes):
            zeros[i] = 0.0
        for start in tile.batches(0, end):
            for _, column in tile.chunks(end, start):
                inputs.store(dx + column, zeros)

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
        dx: inputs.pointer,
        dtarget: targets.pointer,
        rows: i64,
        width: i64,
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
        attrs.cuda.grid_dim = ceil_div(rows, tile.rows)
        attrs.cuda.block_dim = tile.block_threads
        summary, row = register_tensor(f32, [STATISTICS]), blockIdx.x * tile.rows + tile.row
        read_row, spread = tile.row_to_read(row, rows), [weight, weighted, confidence, even]
        this_x, this_target = x + row_offset(read_row, *x_rows), probabilities + row_offset(read_row, *target_rows)
        label, share, is_ignored = 0, 1.0, width == 0
        if has_labels:
            given = labels[read_row]
            share, is_ignored = maths.label_weight(given, width, weight, weighted), given == ignore_index
            label = if_then_else(maths.is_class(given, width), cast(given, i32), 0)
        end = if_then_else(is_ignored or row >= rows, 0, cast(width, i32))

        if problem.measures:
            # The thread that has the label's chunk reports the row, as in place it overwrites that logit.
            reports, picked = tile.member == label // lanes % tile.threads, 0.0
            if has_labels:
                if reports and end > 0:
                    one_input.load(~picked, this_x + label)
            summarize(summary, this_x, this_target, end, *spread, *squashing)
            finish(summary, logit(picked, *squashing), share, share * confidence)
            if reports and row < rows:
                maths.keep(statistics, summary, row, rows, is_ignored)
                if reduction == NONE:
                    result = if_then_else(is_ignored, 0.0, summary[LOSS])
                    losses.store(loss + row, ~result)
        else:
            maths.recall(summary, statistics, read_row, rows)

        if problem.differentiates:
            this_dx = this_x if problem.passes == "in_place" else dx + width * read_row
            gain = incoming(grad, grad_stride, divisor, reduction, read_row)
            if is_ignored and row < rows:
                zero(this_dx, width)
            row_of = [summary, this_x, this_target, this_dx, end, label, share * confidence]
            differentiate(*row_of, gain * squashing[0], *spread, *squashing)
            if not (has_labels or problem.measures):
                if wants_dtarget != 0:
                    row_of = [summary, this_x, dtarget + width * read_row, end]
                    differentiate_target(*row_of, weight, weighted, gain * confidence, *squashing)

    return [cross_entropy, _totalling(problem)] if problem.measures else [cross_entropy]
