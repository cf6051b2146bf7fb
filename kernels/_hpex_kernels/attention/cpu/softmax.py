"""The online softmax: each row keeps the largest score so far, and sums that are relative to it."""

from hidet.lang import f32, grid, i32

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.vector import add, maximum, reduce_lanes, splat, vec
from _hpex_kernels.lib.script import script

NO_SCORE = f32.min_value
"""Where a row's maximum starts. It is finite, so that a hidden key weighs exp(-inf) and not NaN."""


class OnlineSoftmax:
    """`top` and `total` are one vector a row: the maximum in every lane, and the sum spread over the lanes."""

    def __init__(self, problem: Problem, lanes: int, weights: Elements):
        self.exp = exp = exponential(EXACT_DEGREE[problem.dtype])
        outputs, largest = Elements(problem.dtype, lanes), reduce_lanes(maximum, lanes)
        self.sum = reduce_lanes(add, lanes)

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
        def store_output(out: outputs.pointer, sums: ~vec, total: f32, boost: f32):
            scale = boost / total
            for column, count in chunks(problem.value_head, lanes):
                values = sums[column // lanes] * scale
                if total == 0.0:  # the row saw no key, and its zero weights may have met a NaN value
                    values = splat(0.0)
                outputs.store(out + column, values, count)

        self.raise_top, self.weigh, self.store_output = raise_top, weigh, store_output
