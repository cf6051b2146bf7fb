"""The functions on the CPU, each as precise as its result's dtype can show. A task is a piece of one row."""

from hidet.lang import cast, i32, i64, register_tensor

from _hpex_kernels.fast_math.maths import gradient
from _hpex_kernels.fast_math.schedule import CpuSchedule, Problem
from _hpex_kernels.kernel import Dtype, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.pairs import pair_loader, pair_storer
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import estimate_rsqrt, vec
from _hpex_kernels.lib.lanewise import if_less, sqrt
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, smaller

_PIECE = 4096
_AHEAD = 512  # elements. The CPU's own prefetcher starts again at each page
_OVERFLOW = 89.0  # e^89 is past float32's largest value
_SMALLEST_NORMAL = 2.0**-126


def _exp(dtype: Dtype):
    root = exponential(EXACT_DEGREE[dtype])

    @script
    def exp(x: vec) -> vec:
        """The square of e^(x/2), whose own exponent always fits. The product overflows and underflows as it should."""
        half = root(if_less(_OVERFLOW, x, _OVERFLOW, x) * 0.5)
        return half * half

    return exp


def _rsqrt(dtype: Dtype):
    @script
    def rsqrt(x: vec) -> vec:
        if dtype == "float32":
            return 1.0 / sqrt(x)
        if dtype == "float16":  # none of its values is subnormal in float32
            return estimate_rsqrt(x)
        lift = if_less(x, _SMALLEST_NORMAL, 4096.0, 1.0)
        return estimate_rsqrt(x * (lift * lift)) * lift

    return rsqrt


def apply(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes = target.lanes
    inputs, outputs = Elements(problem.input, lanes), Output(problem.output, lanes, schedule.streams_from)
    function = {"exp": _exp(problem.output), "sqrt": sqrt, "rsqrt": _rsqrt(problem.output)}[problem.function]
    by_parity = problem.input == problem.output == "bfloat16"
    load = pair_loader(problem.input, lanes, by_parity)
    # Only a gradient, which is a product of few bits, is ever halfway between two results.
    store = pair_storer(problem.output, lanes, schedule.streams_from, by_parity, ties_to_even=problem.backward)
    prefetch_input = inputs.row_prefetcher(2 * lanes)
    prefetch_output = Elements(problem.output, lanes).row_prefetcher(2 * lanes)

    @script
    def apply_to_piece(x: inputs.pointer, grad: inputs.pointer, y: outputs.pointer, width: i32, streams: bool):
        for _, at, count in chunks(width, 2 * lanes, schedule.ways):
            values, grads = register_tensor(vec, [2]), register_tensor(vec, [2])
            if not streams:
                prefetch_output(y + at + _AHEAD)
            prefetch_input(x + at + _AHEAD)
            load(values, x + at, count)
            if problem.backward:
                prefetch_input(grad + at + _AHEAD)
                load(grads, grad + at, count)
                store(y + at, *[gradient(problem.function, values[i], grads[i]) for i in [0, 1]], count, streams)
            else:
                store(y + at, function(values[0]), function(values[1]), count, streams)

    @script
    def fast_math(
        x: inputs.pointer,
        grad: inputs.pointer,
        y: outputs.pointer,
        width: i64,
        middle: i64,
        outer: i64,
        x_strides: Strides,
        grad_strides: Strides,
        workers: i64,
    ):
        pieces, streams = ceil_div(width, _PIECE), outputs.should_stream(y, width * middle * outer)
        for worker in parallel(workers):
            for task in share_of(pieces * middle * outer, workers).on(worker):
                first, row = task % pieces * _PIECE, task // pieces
                index = [first, row % middle, row // middle]
                if index[2] < outer:
                    sources = [x + offset_at(index, x_strides), grad + offset_at(index, grad_strides)]
                    count = cast(smaller(width - first, i64(_PIECE)), i32)
                    apply_to_piece(*sources, y + row * width + first, count, streams)
            outputs.finish(streams)

    return [fast_math]
