"""Softmax over keys that arrive a tile at a time.

A row keeps its `top`, the largest logit so far, and its `total`, the sum of `exp(logit - top)`. The top starts at the
lowest finite value, so that a hidden key weighs 0 even in a row that has seen no other.
"""

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import f32, i32

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cuda.maths import LOG2_E, exp2, fast_exp, fused, magnitude, maximum, rounded_product
from _hpex_kernels.lib.cuda.reduce import add, reduce_lanes
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN, ROW_LANES, WarpTile
from _hpex_kernels.lib.script import script, unrolled

NO_TOP = f32.min_value
HUGE_TOP = 2.0**20  # up to here a logit's rounding error is at most 1/16
_SUM_PERIOD = 4


def has_bias(problem: Problem) -> bool:
    return problem.mask not in (None, "bool")


def exponential(problem: Problem):
    """Logits are in base 2, except with a bias: masks hold `finfo.min`, which log2(e) would make infinite."""
    return fast_exp if has_bias(problem) else exp2


def in_units(problem: Problem, logit: Expr) -> Expr:
    """From a natural logit to one for `exponential`."""
    return logit if has_bias(problem) else rounded_product(logit, LOG2_E)


def normalizer(total: Expr) -> Expr:
    """A row that saw nothing gives zeros."""
    return if_then_else(total == 0.0, 0.0, 1.0 / total)


def gain_applier(scores: WarpTile) -> Function:
    @script
    def apply_gain(tile: scores.type, gain: f32) -> f32:
        """Returns the gain that is left to apply."""
        for r, c in scores.registers():
            tile[r, c] = rounded_product(tile[r, c], gain)
        return 1.0

    return apply_gain


def huge_top_finder(scores: WarpTile) -> Function:
    """A top is a rounded product and a fused logit is not. If they are huge, the exponential of their difference
    could overflow, so the gain must be applied first."""

    @script
    def has_huge_top(tops: ~f32) -> bool:
        extreme = 0.0
        for r in unrolled(scores.lane_rows):
            extreme = maximum(extreme, magnitude(tops[r]))
        return extreme > HUGE_TOP

    return has_huge_top


class OnlineSoftmax:
    """The steps for a warp's `scores`, and for its `outputs`, the sums of values that they weigh.

    If it `is_lean`, it spends a few operations so that the weights need not all be in registers at once.
    """

    def __init__(self, problem: Problem, scores: WarpTile, outputs: WarpTile, is_lean: bool = True):
        rows, exp = scores.lane_rows, exponential(problem)
        row_maximum, row_sum = reduce_lanes(maximum, ROW_LANES), reduce_lanes(add, ROW_LANES)
        apply_gain, has_huge_top = gain_applier(scores), huge_top_finder(scores)

        @script
        def start(sums: outputs.type, tops: ~f32, totals: ~f32):
            for r in unrolled(rows):
                tops[r], totals[r] = NO_TOP, 0.0
            outputs.clear(sums)

        @script
        def start_with(tops: ~f32, totals: ~f32, r: i32, sink: f32, counts: bool):
            """One lane of a row takes its sink, and only in the one part of the keys that `counts` it."""
            logit = in_units(problem, sink)
            tops[r] = maximum(logit, NO_TOP) if counts else NO_TOP
            totals[r] = exp(logit - tops[r]) if counts and LANE_COLUMN == 0 else 0.0

        @script
        def raise_top(tile: scores.type, r: i32, gain: f32, tops: ~f32, totals: ~f32) -> f32:
            """Takes in a row of the logits `tile * gain`, whose gain must be positive. Returns how its sums fade."""
            top = tile[r, 0]
            for c in unrolled(scores.lane_columns - 1):
                top = maximum(top, tile[r, c + 1])
            top = maximum(tops[r], row_maximum(top) * gain)
            fade = exp(tops[r] - top)
            tops[r] = top
            totals[r] *= fade
            return fade

        @script
        def raise_tops(tile: scores.type, gain: f32, sums: outputs.type, tops: ~f32, totals: ~f32):
            for r in unrolled(rows):
                fade = raise_top(tile, r, gain, tops, totals)
                for c in unrolled(outputs.lane_columns):
                    sums[r, c] *= fade

        @script
        def weigh(tile: scores.type, gain: f32, tops: ~f32, totals: ~f32):
            """Turns the scores into weights, with one fused operation and one exponential each."""
            if has_huge_top(tops):
                gain = apply_gain(tile, gain)
            for c, r in unrolled(scores.lane_columns, rows):
                tile[r, c] = exp(fused(tile[r, c], gain, -tops[r]))
                totals[r] += tile[r, c]
                # Adds zero. Nothing else awaits the total, so ptxas would sum last and keep every weight in a register.
                if is_lean and c % _SUM_PERIOD == _SUM_PERIOD - 1 and c + 1 < scores.lane_columns:
                    tops[r] = fused(totals[r], 0.0, tops[r])

        @script
        def finish(totals: ~f32):
            """Until now each lane has summed only its own columns."""
            for r in unrolled(rows):
                totals[r] = row_sum(totals[r])

        self.start, self.raise_top, self.raise_tops = start, raise_top, raise_tops
        self.start_with, self.weigh, self.finish = start_with, weigh, finish
