"""A block's sweep of one sequence. Each thread keeps a pair in registers, and a frame costs one barrier."""

import math

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor, shared_tensor, void_p
from hidet.lang.cuda import syncthreads, threadIdx

from _hpex_kernels.ctc.maths import Probabilities, Scalars, assign
from _hpex_kernels.ctc.schedule import HEADER, Call, CudaSweeps, Problem
from _hpex_kernels.ctc.sequences import INVALID, in_order, is_class, label_at, record_of
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import WIDEN, Elements
from _hpex_kernels.lib.cuda.maths import fast_exp, maximum
from _hpex_kernels.lib.cuda.reduce import reduce_threads
from _hpex_kernels.lib.script import script, smaller, unrolled

PROBABILITIES = Probabilities(f32, fast_exp)
move = Elements("float32", 2).load
"""Copies a probability, in one access."""


def _edge_of(scratch: Expr, sweep: Expr, call: Call) -> Expr:
    """For each step, the last label of one strip, which the next strip starts from."""
    return scratch + HEADER * call.batch + 2 * (call.frames + 1) * sweep


def table_of(scratch: Expr, sequence: Expr, is_reversed: Expr | bool, call: Call) -> Expr:
    """`[frames, labels, 2]`, in the order of the sweep. The tables follow the edges of backward's sweeps."""
    before = if_then_else(call.concatenated != 0, record_of(scratch, sequence).start[0], sequence * call.longest)
    reverse_start = if_then_else(call.concatenated != 0, call.width, call.batch * call.longest)
    return _edge_of(scratch, 2 * call.batch, call) + 2 * call.frames * (before + reverse_start * cast(is_reversed, i64))


def sweeper(problem: Problem, schedule: CudaSweeps, keeps: bool) -> Function:
    """If it `keeps` them, the forward sweep's table gets the labels, and the reverse one's what arrives at them."""
    threads, ahead = schedule.threads, schedule.ahead
    inputs, widen = Elements(problem.input, 1), WIDEN.get(problem.input, lambda value: value)
    largest = reduce_threads(maximum, threads, 1)

    @script
    def has_bad_label(targets: void_p, start: i64, labels: i32, scalars: Scalars) -> bool:
        call, found = Call(*scalars), 0.0
        for turn in range(ceil_div(labels, threads)):
            position = turn * threads + threadIdx.x
            if position < labels and not is_class(label_at(targets, start + position, call), call.classes):
                found = 1.0
        return largest(found) > 0.0

    @script
    def fetch(
        raw: inputs.pointer, blanks: inputs.pointer, labels: inputs.pointer, stride: i64, first: i32, frames: i32
    ):
        """They are widened only when they are used, as the thread would have to wait for them."""
        for i in unrolled(ahead):
            offset = smaller(first + i, frames - 1) * stride
            raw[2 * i] = blanks[offset]
            raw[2 * i + 1] = labels[offset]

    @script
    def fetch_edge(border: ~f32, edge: ~f32, strip: i32, first: i32, frames: i32):
        """Thread i takes that of step `first + i`."""
        assign(border, 1.0, -math.inf)
        if strip > 0 and threadIdx.x < ahead and first + threadIdx.x <= frames:
            move(border, edge + 2 * cast(first + threadIdx.x, i64))

    @script
    def sweep_strip(
        likelihood: ~f32,
        table: ~f32,
        edge: ~f32,
        of_blank: inputs.pointer,
        of_label: inputs.pointer,
        stride: i64,
        leap: f32,
        strip: i32,
        frames: i32,
        labels: i32,
        is_reversed: bool,
    ):
        # Slot i + 1 has thread i's label. Steps use the two halves in turn, so no one waits for a slot to be read.
        slots = shared_tensor(f32, [2, threads + 1, 2])
        blank, label, previous = register_tensor(f32, [2]), register_tensor(f32, [2]), register_tensor(f32, [2])
        arriving, logs = register_tensor(f32, [2]), register_tensor(f32, [2])
        raw, next_raw = register_tensor(inputs.item, [2 * ahead]), register_tensor(inputs.item, [2 * ahead])
        border, next_border = register_tensor(f32, [2]), register_tensor(f32, [2])
        pair = strip * threads + threadIdx.x
        assign(blank, 1.0, 0.0 if pair == 0 else -math.inf)
        assign(label, 1.0, -math.inf)

        for turn in range(frames // ahead + 2):  # the first only loads
            first = (turn - 1) * ahead
            if pair <= labels and first + ahead < frames:
                fetch(next_raw, of_blank, of_label, stride, first + ahead, frames)
            fetch_edge(next_border, edge, strip, first + ahead, frames)
            for i in unrolled(ahead):
                step = first + i
                if turn > 0 and step <= frames:
                    move(~slots[i % 2, threadIdx.x + 1, 0], label)
                    if threadIdx.x == i:
                        move(~slots[i % 2, 0, 0], border)
                    syncthreads()
                    if pair <= labels:
                        move(previous, ~slots[i % 2, threadIdx.x, 0])
                        if threadIdx.x == threads - 1:
                            move(edge + 2 * cast(step, i64), label)
                        if step < frames:
                            logs[0] = widen(raw[2 * i])
                            logs[1] = widen(raw[2 * i + 1])
                            PROBABILITIES.advance(blank, label, arriving, previous, leap, logs)
                            if keeps and pair < labels:
                                for part in unrolled(2):
                                    arriving[part] = arriving[part] if is_reversed else label[part]
                                move(table + 2 * (cast(step, i64) * labels + pair), arriving)
            for i in unrolled(2 * ahead):
                raw[i] = next_raw[i]
            assign(border, next_border[0], next_border[1])
        if pair == labels and not is_reversed:  # an alignment ends in the last label or in the blank after it
            PROBABILITIES.add(likelihood, blank, previous)
        syncthreads()  # the next strip reads the edge, and writes the slots

    @script
    def sweep(
        log_probs: inputs.pointer, targets: void_p, scratch: ~f32, sequence: i64, is_reversed: bool, scalars: Scalars
    ):
        call, record = Call(*scalars), record_of(scratch, sequence)
        frames, labels, start = record.frames[0], record.labels[0], record.start[0]
        is_bad = labels == INVALID or has_bad_label(targets, start, labels, *scalars)
        if is_bad or labels > frames:
            if threadIdx.x == 0 and not is_reversed:
                assign(record.likelihood, math.nan if is_bad else 1.0, -math.inf)
            return
        edge = _edge_of(scratch, sequence + call.batch * cast(is_reversed, i64), call)
        table = table_of(scratch, sequence, is_reversed, call)
        frame = log_probs + sequence * call.sequence_stride + in_order(0, frames, is_reversed) * call.frame_stride
        stride = -call.frame_stride if is_reversed else call.frame_stride
        for strip in range(labels // threads + 1):
            pair, own, leap = strip * threads + threadIdx.x, call.blank, 0.0
            if pair < labels:
                own = label_at(targets, start + in_order(pair, labels, is_reversed), call)
                if pair > 0 and own == label_at(targets, start + in_order(pair - 1, labels, is_reversed), call):
                    leap = -math.inf
            sweep_strip(
                record.likelihood,
                table,
                edge,
                frame + call.blank,
                frame + own,
                stride,
                leap,
                strip,
                frames,
                labels,
                is_reversed,
            )

    return sweep
