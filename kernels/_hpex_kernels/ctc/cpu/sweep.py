"""One worker's sweeps. The states lie in rows that stay in its cache, and a vector holds neighbouring pairs."""

import math
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, void_p

from _hpex_kernels.ctc.maths import EXPONENT, FRACTION, Probabilities, Scalars, assign
from _hpex_kernels.ctc.schedule import MARGIN, Call, CpuSweeps, Problem, row_pitch
from _hpex_kernels.ctc.sequences import in_order, label_at
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import CACHE_LINE, Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.vector import first_lane, prefetch, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller


class Rows(NamedTuple):
    """Pointers into a worker's scratch. `blanks` and `labels` are two rows each: fractions, then exponents."""

    classes: Expr
    leaps: Expr
    blanks: Expr
    labels: Expr
    gathered: Expr
    shares: Expr


def rows_in(work: Expr, pitch: Expr) -> Rows:
    classes, *others = (cast(work + MARGIN + row * cast(pitch, i64), ~f32) for row in (0, 1, 2, 4, 6, 7))
    return Rows(cast(classes, ~i32), *others)


def band(step: Expr, frames: Expr, labels: Expr) -> tuple[Expr, Expr]:
    """The first and last pair that an alignment can be in at a step, as it moves on by one pair at most."""
    return larger(labels - frames + step, 0), smaller(step, labels)


class Sweeps:
    """`begin`, then `gather` and `advance` for each frame, then `finish`."""

    def __init__(self, problem: Problem, schedule: CpuSweeps, target: Target):
        lanes, exp = target.lanes, exponential(EXACT_DEGREE["float32"])
        inputs, floats = Elements(problem.input, lanes), Elements("float32", lanes)
        vectors, scalar = Probabilities(vec, exp), Probabilities(f32, lambda x: x)
        line = CACHE_LINE // inputs.item.nbytes

        @script
        def load(probability: ~vec, fractions: ~f32, pitch: i32):
            probability[FRACTION] = floats.load(fractions, lanes)
            probability[EXPONENT] = floats.load(fractions + pitch, lanes)

        @script
        def store(fractions: ~f32, pitch: i32, probability: ~vec):
            floats.store(fractions, probability[FRACTION], lanes)
            floats.store(fractions + pitch, probability[EXPONENT], lanes)

        @script
        def begin(work: ~f32, targets: void_p, start: i64, labels: i32, is_reversed: bool, scalars: Scalars):
            """Before the first frame, every alignment is in the first blank."""
            call, pitch = Call(*scalars), row_pitch(labels)
            rows = rows_in(work, pitch)
            for pair in range(pitch - MARGIN):
                rows.classes[pair] = call.blank
                if pair < labels:
                    rows.classes[pair] = label_at(targets, start + in_order(pair, labels, is_reversed), call)
                rows.leaps[pair] = -math.inf if pair > 0 and rows.classes[pair] == rows.classes[pair - 1] else 0.0
                for states in meta.each([rows.blanks, rows.labels]):
                    states[pair] = 1.0
                    states[pitch + pair] = -math.inf
            rows.blanks[pitch] = 0.0
            rows.labels[-1] = 1.0
            rows.labels[pitch - 1] = -math.inf

        @script
        def fetch_early(classes: ~i32, first: i32, last: i32, later: inputs.pointer, width: i32):
            if width <= (last - first) * line:
                for part in range(width // line + 1):
                    prefetch(later + part * line)
            else:
                for pair in range(last - first + 1):
                    prefetch(later + classes[first + pair])

        @script
        def gather(work: ~f32, pitch: i32, first: i32, last: i32, frame: inputs.pointer, blank: i32) -> vec:
            """Lines up the labels' log-probabilities, and returns the blank's."""
            rows = rows_in(work, pitch)
            gathered, blanks = cast(rows.gathered, inputs.pointer), register_tensor(inputs.item, [lanes])
            for lane in meta.range(lanes):
                blanks[lane] = frame[blank]
            for vector in range(last // lanes - first // lanes + 1):
                pair = (first // lanes + vector) * lanes
                for lane in meta.range(lanes):
                    gathered[pair + lane] = frame[rows.classes[pair + lane]]
            return splat(first_lane(inputs.load(blanks, lanes)))

        @script
        def advance(work: ~f32, pitch: i32, pair: i32, blank_log: vec, label: ~vec, arriving: ~vec):
            """One vector of pairs. It works in place, so a frame's vectors must come from the last to the first."""
            rows = rows_in(work, pitch)
            blank, previous, logs = register_tensor(vec, [2]), register_tensor(vec, [2]), register_tensor(vec, [2])
            load(blank, rows.blanks + pair, pitch)
            load(label, rows.labels + pair, pitch)
            load(previous, rows.labels + pair - 1, pitch)
            logs[0] = blank_log
            logs[1] = inputs.load(cast(rows.gathered, inputs.pointer) + pair, lanes)
            vectors.advance(blank, label, arriving, previous, floats.load(rows.leaps + pair, lanes), logs)
            store(rows.blanks + pair, pitch, blank)
            store(rows.labels + pair, pitch, label)

        @script
        def finish(likelihood: ~f32, work: ~f32, labels: i32):
            """An alignment ends in the last label or in the blank after it."""
            pitch = row_pitch(labels)
            rows, blank, label = rows_in(work, pitch), register_tensor(f32, [2]), register_tensor(f32, [2])
            assign(blank, rows.blanks[labels], rows.blanks[pitch + labels])
            assign(label, rows.labels[labels - 1], rows.labels[pitch + labels - 1])
            scalar.add(likelihood, blank, label)

        @script
        def sweep(
            likelihood: ~f32,
            work: ~f32,
            log_probs: inputs.pointer,
            stride: i64,
            frames: i32,
            labels: i32,
            table: ~f32,
            keeps: bool,
            scalars: Scalars,
        ):
            """All that follows `begin`. With `keeps`, the table gets two rows a step: what arrives at the labels."""
            call, pitch = Call(*scalars), row_pitch(labels)
            label, arriving = register_tensor(vec, [2]), register_tensor(vec, [2])
            for step in range(frames):
                first, last = band(step, frames, labels)
                frame = log_probs + step * stride
                if schedule.ahead > 0:
                    fetch_early(
                        rows_in(work, pitch).classes, first, last, frame + schedule.ahead * stride, call.classes
                    )
                blank_log = gather(work, pitch, first, last, frame, call.blank)
                for vector in range(last // lanes - first // lanes + 1):
                    pair = (last // lanes - vector) * lanes
                    advance(work, pitch, pair, blank_log, label, arriving)
                    if keeps:
                        store(table + cast(step, i64) * 2 * pitch + pair, pitch, arriving)
            finish(likelihood, work, labels)

        self.inputs, self.floats, self.exp, self.share, self.load = inputs, floats, exp, vectors.share, load
        self.begin, self.gather, self.advance, self.sweep = begin, gather, advance, sweep
