"""The activations on the CPU, each as precise as its dtype can show. A task is a piece of one row."""

from hidet.lang import cast, i32, i64, meta, register_tensor

from _hpex_kernels.activation.maths import element_function
from _hpex_kernels.activation.schedule import CpuSchedule, Problem
from _hpex_kernels.kernel import ITEM_BYTES, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.pairs import pair_loader, pair_storer
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import splat, vec
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, smaller

_PIECE = 4096


def apply(problem: Problem, schedule: CpuSchedule, target: Target):
    dtype, lanes, by_parity = problem.dtype, target.lanes, problem.dtype == "bfloat16"
    items, outputs = Elements(dtype, lanes), Output(dtype, lanes, schedule.streams_from)
    load, store = pair_loader(dtype, lanes, by_parity), pair_storer(dtype, lanes, schedule.streams_from, by_parity)
    prefetch, ahead = items.row_prefetcher(2 * lanes), schedule.ahead // ITEM_BYTES[dtype]
    compute = element_function(problem, vec, exponential(EXACT_DEGREE[dtype]), lambda x: 1.0 / x)
    is_gated, in_halves = problem.up != "none", problem.up == "half"
    has_dup, output_rows = is_gated and problem.backward, 2 if in_halves and problem.backward else 1
    pointer = items.pointer

    @script
    def read(pair: ~vec, source: pointer, count: i32):
        if ahead > 0:
            prefetch(source + ahead)
        load(pair, source, count)

    @script
    def write(target: pointer, first: vec, second: vec, count: i32, streams: bool):
        if ahead > 0 and not streams:
            prefetch(target + ahead)
        store(target, first, second, count, streams)

    @script
    def apply_to_piece(x: pointer, up: pointer, grad: pointer, y: pointer, dup: pointer, width: i32, streams: bool):
        for at, count in chunks(width, 2 * lanes):
            xs, ups, grads, first, second = [register_tensor(vec, [2]) for _ in [0, 1, 2, 3, 4]]
            for i in meta.range(2):
                ups[i], grads[i] = splat(0.0), splat(0.0)
            read(xs, x + at, count)
            if is_gated:
                read(ups, up + at, count)
            if problem.backward:
                read(grads, grad + at, count)
            compute(xs[0], ups[0], grads[0], first)
            compute(xs[1], ups[1], grads[1], second)
            write(y + at, first[0], second[0], count, streams)
            if has_dup:
                write(dup + at, first[1], second[1], count, streams)

    @script
    def activation(
        x: pointer,
        up: pointer,
        grad: pointer,
        y: pointer,
        dup: pointer,
        width: i64,
        middle: i64,
        outer: i64,
        half: i64,
        x_strides: Strides,
        up_strides: Strides,
        grad_strides: Strides,
        workers: i64,
    ):
        pieces, streams = ceil_div(width, _PIECE), outputs.should_stream(y, width * middle * outer * output_rows)
        for worker in parallel(workers):
            for task in share_of(pieces * middle * outer, workers).on(worker):
                first, row = task % pieces * _PIECE, task // pieces
                index = [first, row % middle, row // middle]
                if index[2] < outer:
                    place = row * width * output_rows + first
                    this_x, this_up = x + offset_at(index, x_strides), up + offset_at(index, up_strides)
                    this_grad, this_dup = grad + offset_at(index, grad_strides), dup + place
                    if in_halves:
                        this_up, this_dup = this_x + half, y + place + width
                    count = cast(smaller(width - first, i64(_PIECE)), i32)
                    apply_to_piece(this_x, this_up, this_grad, y + place, this_dup, count, streams)
            outputs.finish(streams)

    return [activation]
