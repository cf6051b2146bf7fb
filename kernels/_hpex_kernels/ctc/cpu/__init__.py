"""CTC on the CPU. A worker takes whole sequences. Bad lengths or labels raise `fault`, for the host to explain."""

import math

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, f64, i32, i64, repeat, spatial, void_p

from _hpex_kernels.ctc.cpu.gradient import differentiator
from _hpex_kernels.ctc.cpu.sweep import Sweeps
from _hpex_kernels.ctc.maths import Scalars, assign, batch_weight, label_weight, weighted_loss
from _hpex_kernels.ctc.schedule import HEADER, MARGIN, NONE, Call, CpuSweeps, Problem, worker_floats
from _hpex_kernels.ctc.sequences import INVALID, is_class, label_at, labels_taken, locate, record_of
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import parallel, share_of
from _hpex_kernels.lib.cpu.vector import first_lane, splat
from _hpex_kernels.lib.script import script


def _sequences(call: Call, schedule: CpuSweeps):
    if schedule.dealt:
        return repeat(cast(ceil_div(call.batch, call.workers), i32)) * spatial(cast(call.workers, i32))
    return share_of(call.batch, call.workers)


def _work_of(worker: Expr, scratch: Expr, call: Call, backward: bool) -> Expr:
    return scratch + MARGIN * ceil_div(HEADER * call.batch, MARGIN) + worker * worker_floats(call, backward)


@script
def _locate_all(scratch: ~f32, input_lengths: void_p, target_lengths: void_p, scalars: Scalars):
    call, before, total = Call(*scalars), cast(0, i64), cast(0, i64)
    for sequence in range(call.batch):
        total += labels_taken(target_lengths, sequence, *scalars)
    for sequence in range(call.batch):
        locate(scratch, sequence, input_lengths, target_lengths, before, total, *scalars)
        before += labels_taken(target_lengths, sequence, *scalars)


@script
def _needs_sweep(scratch: ~f32, sequence: i32, targets: void_p, fault: ~i32, scalars: Scalars) -> bool:
    """If not, the likelihood is already known: NaN for bad data, and zero for more labels than frames."""
    call, record = Call(*scalars), record_of(scratch, sequence)
    is_valid = record.labels[0] != INVALID
    for position in range(record.labels[0]):
        if not is_class(label_at(targets, record.start[0] + position, call), call.classes):
            is_valid = False
    if not is_valid:
        fault[0] = 1
    assign(record.likelihood, 1.0 if is_valid else math.nan, -math.inf)
    return is_valid and record.labels[0] <= record.frames[0]


def forward(problem: Problem, schedule: CpuSweeps, target: Target):
    sweeps, losses = Sweeps(problem, schedule, target), Elements(problem.loss, target.lanes)

    @script
    def reduce(loss: losses.pointer, scratch: ~f32, scalars: Scalars):
        call, total = Call(*scalars), f64(0.0)
        for sequence in range(call.batch):
            record = record_of(scratch, sequence)
            term = weighted_loss(record.likelihood, record.labels[0], *scalars)
            total += cast(term, f64)
            if call.reduction == NONE:
                losses.store(loss + sequence, splat(term), 1)
        if call.reduction != NONE:
            losses.store(loss, splat(cast(total, f32) * batch_weight(call)), 1)

    @script
    def ctc_loss(
        log_probs: sweeps.inputs.pointer,
        targets: void_p,
        input_lengths: void_p,
        target_lengths: void_p,
        loss: losses.pointer,
        scratch: ~f32,
        fault: ~i32,
        scalars: Scalars,
    ):
        call = Call(*scalars)
        _locate_all(scratch, input_lengths, target_lengths, *scalars)
        for worker in parallel(call.workers):
            work = _work_of(worker, scratch, call, False)
            for sequence in _sequences(call, schedule).on(worker):
                if sequence < call.batch and _needs_sweep(scratch, sequence, targets, fault, *scalars):
                    record, own = record_of(scratch, sequence), log_probs + sequence * call.sequence_stride
                    frames, labels = record.frames[0], record.labels[0]
                    sweeps.begin(work, targets, record.start[0], labels, False, *scalars)
                    sweeps.sweep(record.likelihood, work, own, call.frame_stride, frames, labels, work, False, *scalars)
        reduce(loss, scratch, *scalars)

    return [ctc_loss]


def backward(problem: Problem, schedule: CpuSweeps, target: Target):
    sweeps, losses = Sweeps(problem, schedule, target), Elements(problem.loss, target.lanes)
    differentiate = differentiator(sweeps, target.lanes)

    @script
    def ctc_loss_backward(
        log_probs: sweeps.inputs.pointer,
        targets: void_p,
        input_lengths: void_p,
        target_lengths: void_p,
        grad: losses.pointer,
        dx: sweeps.inputs.pointer,
        scratch: ~f32,
        fault: ~i32,
        scalars: Scalars,
    ):
        call = Call(*scalars)
        _locate_all(scratch, input_lengths, target_lengths, *scalars)
        for worker in parallel(call.workers):
            work = _work_of(worker, scratch, call, True)
            for sequence in _sequences(call, schedule).on(worker):
                if sequence < call.batch:
                    record, is_possible = (
                        record_of(scratch, sequence),
                        _needs_sweep(scratch, sequence, targets, fault, *scalars),
                    )
                    scale = first_lane(losses.load(grad + sequence * call.grad_stride, 1))
                    scale *= label_weight(record.labels[0], call) * batch_weight(call)
                    own_dx, own = dx + sequence * call.dx_sequence_stride, log_probs + sequence * call.sequence_stride
                    differentiate(own_dx, own, targets, work, scale, is_possible, *record, *scalars)

    return [ctc_loss_backward]
