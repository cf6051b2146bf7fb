"""CTC on CUDA, in three stages: locate the sequences, sweep them, and then reduce the losses or write the gradient."""

from hidet.lang import attrs, cast, f32, i64, register_tensor, shared_tensor, void_p
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.ctc.cuda.gradient import gradient_stage
from _hpex_kernels.ctc.cuda.sweep import sweeper
from _hpex_kernels.ctc.maths import Scalars, batch_weight, weighted_loss
from _hpex_kernels.ctc.schedule import NONE, Call, CudaSweeps, Problem
from _hpex_kernels.ctc.sequences import labels_taken, locate, record_of
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import add, reduce_threads
from _hpex_kernels.lib.script import script, smaller

_THREADS = 128  # of the one block that walks the batch
_block_sum = reduce_threads(add, _THREADS, 1)


@script
def _locate_all(scratch: ~f32, input_lengths: void_p, target_lengths: void_p, scalars: Scalars):
    """Each thread takes a run of sequences, and starts from the labels that the earlier runs take."""
    call, of_run = Call(*scalars), shared_tensor(i64, [_THREADS])
    run, taken, before, total = ceil_div(call.batch, _THREADS), cast(0, i64), cast(0, i64), cast(0, i64)
    first = threadIdx.x * run
    count = smaller(run, call.batch - first)
    if call.concatenated != 0:
        for i in range(count):
            taken += labels_taken(target_lengths, first + i, *scalars)
        of_run[threadIdx.x] = taken
        syncthreads()
        for thread in range(_THREADS):
            if thread == threadIdx.x:
                before = total
            total += of_run[thread]
    for i in range(count):
        locate(scratch, first + i, input_lengths, target_lengths, before, total, *scalars)
        before += labels_taken(target_lengths, first + i, *scalars)


def _sweep_stage(problem: Problem, schedule: CudaSweeps, directions: int):
    inputs, sweep = Elements(problem.input, 1), sweeper(problem, schedule, keeps=directions == 2)

    @script
    def sweep_sequences(log_probs: inputs.pointer, targets: void_p, scratch: ~f32, scalars: Scalars):
        attrs.cuda.grid_dim = directions * Call(*scalars).batch
        attrs.cuda.block_dim = schedule.threads
        sweep(log_probs, targets, scratch, blockIdx.x // directions, blockIdx.x % directions == 1, *scalars)

    return sweep_sequences


def forward(problem: Problem, schedule: CudaSweeps, target: Target):
    inputs, losses = Elements(problem.input, 1), Elements(problem.loss, 1)

    @script
    def ctc_loss(
        log_probs: inputs.pointer,
        targets: void_p,
        input_lengths: void_p,
        target_lengths: void_p,
        loss: losses.pointer,
        scratch: ~f32,
        scalars: Scalars,
    ):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = _THREADS
        _locate_all(scratch, input_lengths, target_lengths, *scalars)

    @script
    def reduce_losses(loss: losses.pointer, scratch: ~f32, scalars: Scalars):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = _THREADS
        call, value, total = Call(*scalars), register_tensor(f32, [1]), 0.0
        for turn in range(ceil_div(call.batch - threadIdx.x, _THREADS)):
            sequence = turn * _THREADS + threadIdx.x
            record = record_of(scratch, sequence)
            value[0] = weighted_loss(record.likelihood, record.labels[0], *scalars)
            total += value[0]
            if call.reduction == NONE:
                losses.store(loss + sequence, value)
        value[0] = _block_sum(total) * batch_weight(call)
        if call.reduction != NONE and threadIdx.x == 0:
            losses.store(loss, value)

    return [ctc_loss, _sweep_stage(problem, schedule, 1), reduce_losses]


def backward(problem: Problem, schedule: CudaSweeps, target: Target):
    """The two directions run side by side, so this takes no more steps than forward."""
    inputs, losses = Elements(problem.input, 1), Elements(problem.loss, 1)

    @script
    def ctc_loss_backward(
        log_probs: inputs.pointer,
        targets: void_p,
        input_lengths: void_p,
        target_lengths: void_p,
        grad: losses.pointer,
        dx: inputs.pointer,
        scratch: ~f32,
        scalars: Scalars,
    ):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = _THREADS
        _locate_all(scratch, input_lengths, target_lengths, *scalars)

    return [ctc_loss_backward, _sweep_stage(problem, schedule, 2), gradient_stage(problem, schedule)]
