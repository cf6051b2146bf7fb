"""Partial results, each over some of a row's keys: the sums of its channels, and behind them its top and its total."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor, repeat, spatial
from hidet.lang.cuda import threadIdx

from _hpex_kernels.attention.cuda.softmax import NO_TOP, exponential, normalizer
from _hpex_kernels.attention.maths import AMAX_O, AMAX_S, Parameters, raise_amax
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.fp8 import elements_of
from _hpex_kernels.lib.cuda.maths import maximum
from _hpex_kernels.lib.cuda.reduce import add, reduce_lanes
from _hpex_kernels.lib.lanewise import larger_size
from _hpex_kernels.lib.script import script, unrolled

QUAD = 4
"""The channels that a thread merges."""
TOP, TOTAL = QUAD, QUAD + 1
MERGED = [QUAD + 2]
"""The shape of a thread's merged registers: its channels, the top and the total."""

floats = Elements("float32", QUAD)


def part_width(problem: Problem) -> int:
    """The channels of a part in global memory."""
    return problem.partial_floats - QUAD


def merger(problem: Problem, width: int, pitch: int, lanes: int) -> Function:
    """`merge(merged, parts, count, channel)`, for parts of `width` channels that lie `pitch` floats apart.

    Each group of `lanes` neighbours divides the parts, and all of them receive the result.
    """
    exp, largest, total = exponential(problem), reduce_lanes(maximum, lanes), reduce_lanes(add, lanes)

    def my_parts(count: Expr):
        return (repeat(ceil_div(count, lanes), attrs="u4") * spatial(lanes)).on(threadIdx.x % lanes)

    @script
    def merge(merged: ~f32, parts: ~f32, count: i32, channel: i32):
        top, sums = NO_TOP, register_tensor(f32, [QUAD])
        for i in my_parts(count):
            if i < count:
                top = maximum(top, parts[i * pitch + width])
        top = largest(top)

        for c in unrolled(*MERGED):
            merged[c] = 0.0
        for i in my_parts(count):
            if i < count:
                part = parts + i * pitch
                fade = exp(part[width] - top)
                floats.load(sums, part + channel)
                for c in unrolled(QUAD):
                    merged[c] += sums[c] * fade
                merged[TOTAL] += part[width + 1] * fade
        for c in unrolled(QUAD):
            merged[c] = total(merged[c])
        merged[TOP], merged[TOTAL] = top, total(merged[TOTAL])

    return merge


def _scaler(problem: Problem) -> Function:
    @script
    def measure_and_scale(merged: ~f32, channel: i32, last_scale: f32, amaxes: ~f32):
        size = 0.0
        for c in unrolled(QUAD):
            size = larger_size(size, merged[c])
            merged[c] *= last_scale
        if cast(amaxes, i64) != 0 and channel < problem.value_head:
            raise_amax(amaxes + AMAX_O, size)
            if channel == 0:
                raise_amax(amaxes + AMAX_S, normalizer(merged[TOTAL]))  # the top score weighs 1

    return measure_and_scale


def finisher(problem: Problem, target: Target) -> Function:
    """`finish(row, channel, merged, *ending)` normalises a thread's channels and stores those that exist."""
    lanes = QUAD if problem.aligned else 1
    outputs, measure_and_scale = elements_of(problem.out_dtype, lanes, target), _scaler(problem)

    @script
    def finish(row: outputs.pointer, channel: i32, merged: ~f32, ending: Parameters(problem).Ending):
        factor = normalizer(merged[TOTAL])
        if problem.is_scaled:
            factor *= ending[0]
        for c in unrolled(QUAD):
            merged[c] *= factor
        if problem.is_scaled:
            measure_and_scale(merged, channel, *ending[1:])
        for c in unrolled(QUAD // lanes):
            if channel + c < problem.value_head:
                outputs.store(row + channel + c, merged + c)

    return finish
