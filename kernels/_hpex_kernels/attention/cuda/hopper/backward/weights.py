"""From scores to P and dS. Both are transposed, with a key in each row, so that they can be an A in registers."""

from collections.abc import Callable

from hidet.ir.expr import Expr, logical_or
from hidet.ir.func import Function
from hidet.lang import f32, i32, register_tensor, u32

from _hpex_kernels.attention.cuda.backward.layout import DELTA, RECIPROCAL, TOP
from _hpex_kernels.attention.cuda.hopper.backward.places import Places
from _hpex_kernels.attention.cuda.softmax import HUGE_TOP, fused, gain_applier, magnitude
from _hpex_kernels.attention.cuda.spans import load_span
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import LOG2_E, exp2, maximum
from _hpex_kernels.lib.cuda.reduce import WARP, vote
from _hpex_kernels.lib.cuda.warp_tile import LANE, LANE_COLUMN, WarpTile
from _hpex_kernels.lib.script import larger, script, smaller, unrolled

_pairs = Elements("float32", 2)


def huge_top_finder(scores: WarpTile, places: Places) -> Function:
    @script
    def has_huge_top(turn: u32) -> bool:
        extreme = 0.0
        for run in unrolled(scores.columns // WARP):
            extreme = maximum(extreme, magnitude(places.note(turn, TOP, run * WARP + LANE)))
        return vote(extreme > HUGE_TOP) != 0

    return has_huge_top


def weigher(scores: WarpTile, places: Places) -> Function:
    apply_gain = gain_applier(scores)

    @script
    def weigh(tile: scores.type, scale: f32, is_huge: bool, turn: u32):
        """The logits are rounded as the forward pass rounded them."""
        gain, tops, reciprocals = scale * LOG2_E, register_tensor(f32, [2]), register_tensor(f32, [2])
        if is_huge or gain <= 0.0:
            gain = apply_gain(tile, gain)
            for r, c in scores.registers():  # one last place too many could overflow
                top = places.note(turn, TOP, scores.column(c))
                tile[r, c] = top if tile[r, c] > top else tile[r, c]
        for pair in unrolled(scores.lane_columns // 2):
            _pairs.load(tops, ~places.note(turn, TOP, scores.column(2 * pair)))
            _pairs.load(reciprocals, ~places.note(turn, RECIPROCAL, scores.column(2 * pair)))
            for r, i in unrolled(2, 2):
                tile[r, 2 * pair + i] = exp2(fused(tile[r, 2 * pair + i], gain, -tops[i])) * reciprocals[i]

    return weigh


def key_hider(scores: WarpTile, causal: bool) -> Function:
    """Clears the rows from `keys` on. With `causal`, also row i before column `diagonal + i`.

    Columns past the last query need nothing, as their reciprocal is 0.
    """

    @script
    def hide_keys(weights: scores.type, keys: i32, diagonal: i32):
        if keys < scores.rows or (causal and diagonal + scores.rows > 1):
            for r in unrolled(scores.lane_rows):
                first_seeing = diagonal + scores.row(r) if causal else 0
                unseen = (first_seeing if scores.row(r) < keys else scores.columns) - LANE_COLUMN
                for c in unrolled(scores.lane_columns):
                    weights[r, c] = 0.0 if scores.past_first_column(c) < unseen else weights[r, c]

    return hide_keys


class Sight:
    """What a step's spans, which came with its queries, make of a range of keys. The whole warp must ask."""

    def __init__(self, scores: WarpTile, places: Places):
        def any_span(holds: Callable[[Expr, Expr, Expr, Expr], Expr]) -> Function:
            @script
            def ask(turn: u32, first_key: i32, end_key: i32) -> bool:
                span, found = register_tensor(i32, [2]), False
                for run in unrolled(scores.columns // WARP):
                    load_span(span, places.spans(turn), run * WARP + LANE)
                    found = found or holds(span[0], span[1], first_key, end_key)
                return vote(found) != 0

            return ask

        self.sees_any = any_span(lambda first, end, low, high: larger(first, low) < smaller(end, high))
        self.misses_any = any_span(lambda first, end, low, high: logical_or(first > low, end < high))

        @script
        def hide_outside(weights: scores.type, turn: u32, key: i32):
            """Spans end with the last key, so this also clears the rows past it."""
            span = register_tensor(i32, [2])
            for c in unrolled(scores.lane_columns):
                load_span(span, places.spans(turn), scores.column(c))
                for r in unrolled(scores.lane_rows):
                    mine = key + scores.row(r)
                    weights[r, c] = weights[r, c] if span[0] <= mine and mine < span[1] else 0.0

        self.hide_outside = hide_outside


def chain_rule(scores: WarpTile, places: Places) -> Function:
    @script
    def apply_chain_rule(slopes: scores.type, weights: scores.type, turn: u32):
        """Turns V dO^T into dS."""
        deltas = register_tensor(f32, [2])
        for pair in unrolled(scores.lane_columns // 2):
            _pairs.load(deltas, ~places.note(turn, DELTA, scores.column(2 * pair)))
            for r, i in unrolled(2, 2):
                slopes[r, 2 * pair + i] = weights[r, 2 * pair + i] * (slopes[r, 2 * pair + i] - deltas[i])

    return apply_chain_rule
