"""The online softmax: each row keeps the largest score so far, and sums that are relative to it."""

from hidet.lang import cast, f32, grid, i32, i64

from _hpex_kernels.attention.maths import AMAX_O, AMAX_S, Parameters, raise_amax
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.fp8 import elements_of
from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.vector import add, keep_first, maximum, reduce_lanes, splat, vec
from _hpex_kernels.lib.lanewise import larger_size
from _hpex_kernels.lib.script import script

NO_SCORE = f32.min_value
"""Where a row's maximum starts. It is finite, so that a hidden key weighs exp(-inf) and not NaN."""


class OnlineSoftmax:
    """`top` and `total` are one vector a row: the maximum in every lane, and the sum spread over the lanes."""

    def __init__(self, problem: Problem, lanes: int, weights: Elements):
        self.exp = exp = exponential(EXACT_DEGREE["bfloat16" if problem.is_fp8 else problem.dtype])
        outputs, largest = elements_of(problem.out_dtype, lanes), reduce_lanes(maximum, lanes)
        self.sum, largest_size = reduce_lanes(add, lanes), reduce_lanes(larger_size, lanes)
        self.out_pointer, is_scaled = outputs.pointer, problem.is_scaled

        @script
        def start_with(top: ~vec, total: ~vec, sink: f32):
            top[0] = maximum(splat(sink), splat(NO_SCORE))
            total[0] = keep_first(exp(sink - top[0]), 1, 0.0)

        @script
        def raise_top(top: ~vec, block_top: vec) -> vec:
            """Returns the factor by which the row's earlier sums shrink."""
            previous, both = top[0], maximum(block_top, top[0])
            top[0] = splat(largest(~both))
            return exp(previous - top[0])

        @script
        def weigh(row_weights: weights.pointer, scores: ~vec, vectors: i32, top: vec) -> vec:
            """Returns the sum of the weights."""
            sums = splat(0.0)
            for i in grid(vectors, attrs="u2"):
                weight = exp(scores[i] - top)
                sums += weight
                weights.store(row_weights + i * lanes, weight, lanes)
            return sums

        @script
        def store_output(out: outputs.pointer, sums: ~vec, total: f32, boost: f32, ending: Parameters(problem).Ending):
            scale = boost / total
            if is_scaled:
                gain, last_scale, amaxes = ending
                scale, sizes = scale * gain, splat(0.0)
            for column, count in chunks(problem.value_head, lanes):
                values = sums[column // lanes] * scale
                if total == 0.0:  # the row saw no key, and its zero weights may have met a NaN value
                    values = splat(0.0)
                if is_scaled:
                    sizes, values = larger_size(sizes, values), values * last_scale
                outputs.store(out + column, values, count)
            if is_scaled:
                if cast(amaxes, i64) != 0 and total != 0.0:
                    raise_amax(amaxes + AMAX_S, 1.0 / total)  # the top score weighs 1
                    raise_amax(amaxes + AMAX_O, largest_size(~sizes))

        self.start_with, self.raise_top, self.weigh, self.store_output = start_with, raise_top, weigh, store_output
