"""One sequence's gradient. The reverse sweep fills a table, and the forward one then writes a frame at each step."""

import math

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, void_p

from _hpex_kernels.ctc.cpu.sweep import Sweeps, band, rows_in
from _hpex_kernels.ctc.maths import Scalars, invert, is_zeroed, loss_of, slope
from _hpex_kernels.ctc.schedule import MARGIN, ROWS, Call, row_pitch
from _hpex_kernels.ctc.sequences import Record
from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.vector import splat, swap_lanes, vec
from _hpex_kernels.lib.lanewise import if_less
from _hpex_kernels.lib.script import script, smaller

_LEAST_SHARE = 2.0**-40  # most labels have less in any one frame, and are passed over
_OVERFLOW = 88.7  # the exponential gives infinity here, and nonsense beyond


def differentiator(sweeps: Sweeps, lanes: int) -> Function:
    inputs, floats = sweeps.inputs, sweeps.floats

    @script
    def fill(dx: inputs.pointer, first: i32, end: i32, value: f32, scalars: Scalars):
        call = Call(*scalars)
        for frame in range(end - first):
            for column, count in chunks(call.classes, lanes):
                inputs.store(dx + (first + frame) * call.dx_frame_stride + column, splat(value), count)

    @script
    def find_shares(work: ~f32, labels: i32, first: i32, last: i32, blank_log: vec, onward_row: ~f32, inverse: ~f32):
        pitch = row_pitch(labels)
        label, arriving, onward = register_tensor(vec, [2]), register_tensor(vec, [2]), register_tensor(vec, [2])
        for vector in range(last // lanes - first // lanes + 1):
            pair = (last // lanes - vector) * lanes
            sweeps.advance(work, pitch, pair, blank_log, label, arriving)
            sweeps.load(onward, onward_row + (labels - pair - lanes), pitch)
            for part in meta.range(2):
                onward[part] = swap_lanes(onward[part], lanes - 1)
            floats.store(rows_in(work, pitch).shares + pair, sweeps.share(label, onward, inverse), lanes)

    @script
    def sum_by_class(by_class: ~f32, work: ~f32, labels: i32, first: i32, last: i32, blank: i32):
        rows, total = rows_in(work, row_pitch(labels)), 0.0
        for i in range(smaller(last + 1, labels) - first):
            share = rows.shares[first + i]
            if share > _LEAST_SHARE:
                by_class[rows.classes[first + i]] += share
                total += share
        by_class[blank] += 1.0 - total

    @script
    def write_frame(dx: inputs.pointer, frame: inputs.pointer, by_class: ~f32, classes: i32, scale: f32):
        """Leaves `by_class` empty again."""
        for column, count in chunks(classes, lanes):
            logs, shares = inputs.load(frame + column, count), floats.load(by_class + column, lanes)
            probabilities = sweeps.exp(if_less(_OVERFLOW, logs, _OVERFLOW, logs))
            inputs.store(dx + column, slope(logs, probabilities, shares) * scale, count)
            floats.store(by_class + column, splat(0.0), lanes)

    @script
    def differentiate(
        dx: inputs.pointer,
        log_probs: inputs.pointer,
        targets: void_p,
        work: ~f32,
        scale: f32,
        is_possible: bool,
        fields: meta.types([~i32, ~i32, ~i64, ~f32]),
        scalars: Scalars,
    ):
        call, record, inverse = Call(*scalars), Record(*fields), register_tensor(f32, [2])
        frames, labels, pitch = record.frames[0], record.labels[0], row_pitch(record.labels[0])
        by_class = work + MARGIN + ROWS * row_pitch(call.longest)
        table = by_class + row_pitch(call.classes)
        if is_possible:
            sweeps.begin(work, targets, record.start[0], labels, True, *scalars)
            last_frame = log_probs + (frames - 1) * call.frame_stride
            sweeps.sweep(record.likelihood, work, last_frame, -call.frame_stride, frames, labels, table, True, *scalars)

        loss = loss_of(record.likelihood)
        if loss < math.inf:
            invert(inverse, record.likelihood)
            for column in range(row_pitch(call.classes)):
                by_class[column] = 0.0
            sweeps.begin(work, targets, record.start[0], labels, False, *scalars)
            for step in range(frames):
                first, last = band(step, frames, labels)
                frame, onward_row = (
                    log_probs + step * call.frame_stride,
                    table + cast(frames - 1 - step, i64) * 2 * pitch,
                )
                blank_log = sweeps.gather(work, pitch, first, last, frame, call.blank)
                find_shares(work, labels, first, last, blank_log, onward_row, inverse)
                sum_by_class(by_class, work, labels, first, last, call.blank)
                write_frame(dx + step * call.dx_frame_stride, frame, by_class, call.classes, scale)
        else:
            fill(dx, 0, frames, 0.0 if is_zeroed(loss, call.zero_infinity) else math.nan, *scalars)
        fill(dx, frames, call.frames, 0.0, *scalars)

    return differentiate
