"""The gradient from the two sweeps' tables. A warp takes a tile of one frame's classes.

Labels of one class add their shares in shared memory, as integers, whose sum does not depend on the order.
"""

import math

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, shared_tensor, spatial, u32, void_p
from hidet.lang.cuda import blockIdx, syncwarp, threadIdx

from _hpex_kernels.ctc.cuda.sweep import PROBABILITIES, move, table_of
from _hpex_kernels.ctc.maths import Scalars, batch_weight, invert, is_zeroed, label_weight, loss_of, slope
from _hpex_kernels.ctc.schedule import Call, CudaSweeps, Problem
from _hpex_kernels.ctc.sequences import label_at, record_of
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.atomics import fetch_add
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import precise_exp
from _hpex_kernels.lib.cuda.reduce import WARP, add, reduce_lanes
from _hpex_kernels.lib.script import script, smaller, unrolled

_WARPS = 4
_WHOLE = 2**29  # the share of all alignments, in fixed point
_LANE = threadIdx.x % WARP

_warp_sum = reduce_lanes(add, WARP, u32)


@script
def _sum_by_class(
    by_class: ~i32,
    first: i32,
    columns: i32,
    targets: void_p,
    scratch: ~f32,
    sequence: i64,
    frame: i32,
    scalars: Scalars,
):
    call, record = Call(*scalars), record_of(scratch, sequence)
    frames, labels, start = record.frames[0], record.labels[0], record.start[0]
    there, onward, inverse = register_tensor(f32, [2]), register_tensor(f32, [2]), register_tensor(f32, [2])
    invert(inverse, record.likelihood)
    there_row = table_of(scratch, sequence, False, call) + 2 * cast(frame, i64) * labels
    onward_row = table_of(scratch, sequence, True, call) + 2 * cast(frames - 1 - frame, i64) * labels
    has_blank, total = call.blank >= first and call.blank < first + columns, u32(0)
    for turn in range(ceil_div(labels - _LANE, WARP)):
        position = turn * WARP + _LANE
        column = cast(label_at(targets, start + position, call), i32) - first
        is_ours = column >= 0 and column < columns
        if is_ours or has_blank:
            move(there, there_row + 2 * position)
            move(onward, onward_row + 2 * (labels - 1 - position))
            share = PROBABILITIES.share(there, onward, inverse)
            units = cast(smaller(share, 2.0) * _WHOLE + 0.5, i32) if share > 0.0 else 0
            total += cast(units, u32)
            if is_ours and units > 0:  # few labels have a share of any one frame, so few collide
                fetch_add(by_class + column, units)
    total = _warp_sum(total)
    if has_blank and _LANE == 0:
        fetch_add(by_class + (call.blank - first), cast(u32(_WHOLE) - total, i32))


def gradient_stage(problem: Problem, schedule: CudaSweeps) -> Function:
    lanes, tile = problem.cuda_lanes, schedule.tile
    inputs, losses = Elements(problem.input, lanes), Elements(problem.loss, 1)
    words = Elements("float32", lanes)

    @script
    def fill(dx: inputs.pointer, columns: i32, value: f32):
        values = register_tensor(f32, [lanes])
        for i in unrolled(lanes):
            values[i] = value
        for turn in range(ceil_div(columns - _LANE * lanes, WARP * lanes)):
            inputs.store(dx + (turn * WARP + _LANE) * lanes, values)

    @script
    def write(dx: inputs.pointer, log_probs: inputs.pointer, by_class: ~i32, columns: i32, scale: f32):
        values, units = register_tensor(f32, [lanes]), register_tensor(i32, [lanes])
        for turn in range(ceil_div(columns - _LANE * lanes, WARP * lanes)):
            column = (turn * WARP + _LANE) * lanes
            inputs.load(values, log_probs + column)
            words.load(cast(units, ~f32), cast(by_class + column, ~f32))
            for i in unrolled(lanes):
                values[i] = slope(values[i], precise_exp(values[i]), cast(units[i], f32) * (1 / _WHOLE)) * scale
            inputs.store(dx + column, values)

    @script
    def write_gradient(
        log_probs: inputs.pointer,
        targets: void_p,
        grad: losses.pointer,
        dx: inputs.pointer,
        scratch: ~f32,
        scalars: Scalars,
    ):
        call = Call(*scalars)
        attrs.cuda.grid_dim = call.batch * ceil_div(call.frames, _WARPS) * ceil_div(call.classes, tile)
        attrs.cuda.block_dim = _WARPS * WARP
        tiles, scale = shared_tensor(i32, [_WARPS, tile]), register_tensor(f32, [1])
        shape = cast(call.batch, i32), cast(ceil_div(call.frames, _WARPS), i32), cast(ceil_div(call.classes, tile), i32)
        sequence, group, part = spatial(*shape).map(blockIdx.x)
        frame, first, by_class = group * _WARPS + threadIdx.x // WARP, part * tile, ~tiles[threadIdx.x // WARP, 0]
        if frame >= call.frames:
            return
        record, columns = record_of(scratch, sequence), smaller(cast(call.classes, i32) - first, tile)
        own_dx = dx + sequence * call.dx_sequence_stride + frame * call.dx_frame_stride + first
        loss = loss_of(record.likelihood)
        if frame >= record.frames[0] or is_zeroed(loss, call.zero_infinity):
            fill(own_dx, columns, 0.0)
        elif loss < math.inf:
            for turn in range(ceil_div(columns, WARP)):
                by_class[turn * WARP + _LANE] = 0
            syncwarp()
            _sum_by_class(by_class, first, columns, targets, scratch, sequence, frame, *scalars)
            syncwarp()
            losses.load(scale, grad + sequence * call.grad_stride)
            scale[0] *= label_weight(record.labels[0], call) * batch_weight(call)
            own = log_probs + sequence * call.sequence_stride + frame * call.frame_stride + first
            write(own_dx, own, by_class, columns, scale[0])
        else:
            fill(own_dx, columns, math.nan)

    return write_gradient
