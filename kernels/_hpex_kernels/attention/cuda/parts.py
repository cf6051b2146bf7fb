"""Partial results, each over some of a row's keys: the sums of its channels, and behind them its top and its total."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32, i32, register_tensor, repeat, spatial
from hidet.lang.cuda import threadIdx

from _hpex_kernels.attention.cuda.softmax import NO_TOP, exponential, normalizer
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import maximum
from _hpex_kernels.lib.cuda.reduce import add, reduce_lanes
from _hpex_kernels.lib.script import script, unrolled

QUAD = 4
"""The channels that a thread merges."""
TOP, TOTAL = QUAD, QUAD + 1
MERGED = [QUAD + 2]
"""The shape of a thread's merged registers: its channels, the top and the total."""

floats = Elements("float32", QUAD)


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


def finisher(problem: Problem) -> Function:
    """`finish(row, channel, merged)` normalises a thread's channels and stores those that exist."""
    lanes = QUAD if problem.aligned else 1
    outputs = Elements(problem.dtype, lanes)

    @script
    def finish(row: outputs.pointer, channel: i32, merged: ~f32):
        factor = normalizer(merged[TOTAL])
        for c in unrolled(QUAD):
            merged[c] *= factor
        for c in unrolled(QUAD // lanes):
            if channel + c < problem.value_head:
                outputs.store(row + channel + c, merged + c)

    return finish
