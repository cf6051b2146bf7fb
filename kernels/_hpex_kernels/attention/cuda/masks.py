"""Hiding keys from a warp's scores: by their position, and by the caller's mask."""

import math
from typing import Any, Protocol

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.ir.type import PointerType
from hidet.lang import boolean, cast, f32, i32, i64, meta, register_tensor, repeat, spatial, u8, u16, u32

from _hpex_kernels.attention.cuda.softmax import fused, gain_applier, has_bias
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS, Elements
from _hpex_kernels.lib.cuda.maths import LOG2_E
from _hpex_kernels.lib.cuda.reduce import WARP, reduce_lanes
from _hpex_kernels.lib.cuda.shared_tile import CHUNK
from _hpex_kernels.lib.cuda.warp_tile import LANE, LANE_COLUMN, WarpTile
from _hpex_kernels.lib.script import larger, script, smaller, unrolled

HIDDEN = -math.inf
_HIDING_BITS = {"bool": 0, "float16": 0xFC00, "bfloat16": 0xFF80, "float32": 0xFF800000}


def edge_hider(scores: WarpTile, causal: bool) -> Function:
    """Hides the columns from `keys` on. With `causal`, row i also sees none past column `diagonal + i`."""

    @script
    def hide_edge(tile: scores.type, keys: i32, diagonal: i32):
        if keys < scores.columns or (causal and diagonal < scores.columns - 1):
            for r in unrolled(scores.lane_rows):
                seen = (smaller(keys, diagonal + scores.row(r) + 1) if causal else keys) - LANE_COLUMN
                for c in unrolled(scores.lane_columns):
                    tile[r, c] = tile[r, c] if scores.past_first_column(c) < seen else HIDDEN

    return hide_edge


def pointer_to_mask(problem: Problem) -> PointerType:
    return Elements(problem.mask, 1).pointer if has_bias(problem) else ~u8


class Applied(Protocol):
    """`apply(tile, scale, keys, *place)` masks the first `keys` columns. With a bias it also scales the scores."""

    Place: Any
    apply: Function


class Mask:
    """The caller's mask, which each lane reads from global memory for the scores that it holds.

    A place is the mask at the tile's first key, the offset of each of the lane's rows, and `has_aligned_pairs`.
    A sweep's `Arguments` are the place of its first key, and it has nothing to `fetch` ahead.
    """

    def __init__(self, problem: Problem, scores: WarpTile):
        self.pointer, self._item_bytes = pointer_to_mask(problem), ITEM_BYTES[problem.mask or "bool"]
        self.Arguments = self.Place = meta.types([self.pointer, ~i64, boolean])
        apply_one, apply_two = (applier(problem, lanes) for lanes in (1, 2))

        @script
        def apply(tile: scores.type, scale: f32, keys: i32, mask: self.pointer, row_offsets: ~i64, paired: bool):
            mine = mask + LANE_COLUMN
            if paired and keys >= scores.columns:
                for r, pair in scores.pairs():
                    apply_two(~tile[r, 2 * pair], scale, mine + row_offsets[r] + 8 * pair)
            else:
                for c, r in unrolled(scores.lane_columns, scores.lane_rows):
                    if scores.past_first_column(c) < keys - LANE_COLUMN:
                        apply_one(~tile[r, c], scale, mine + row_offsets[r] + scores.past_first_column(c))

        self.apply = apply

    @staticmethod
    def place(step: Expr, key: Expr, mask: Expr, row_offsets: Expr, paired: Expr) -> list[Expr]:
        return [mask + key, row_offsets, paired]

    def has_aligned_pairs(self, mask: Expr, strides: list[Expr]) -> Expr:
        """Whether one load can take each even key together with the next."""
        return ((cast(mask, i64) // self._item_bytes | strides[0] | strides[1] | strides[2]) & 1) == 0


def hull_finder(problem: Problem) -> Function:
    """Gives a whole warp a range that starts at an even key, and holds all the keys that one row of a mask shows."""
    item_bytes, hiding = ITEM_BYTES[problem.mask or "bool"], _HIDING_BITS[problem.mask or "bool"]
    item, chunk_keys = {1: u8, 2: u16, 4: u32}[item_bytes], CHUNK // item_bytes
    hiding_word = u32(hiding * 0x10001 if item_bytes == 2 else hiding)
    least, greatest = reduce_lanes(smaller, WARP, i32), reduce_lanes(larger, WARP, i32)

    def mine(count: Expr):
        return (repeat(ceil_div(count, WARP), attrs="u4") * spatial(WARP)).on(LANE)

    @script
    def find_hull(hull_first: ~i32, hull_end: ~i32, mask: pointer_to_mask(problem), keys: i32):
        first, end, words, items = keys, 0, register_tensor(u32, [4]), cast(mask, ~item)
        chunks = keys // chunk_keys if cast(mask, i64) % CHUNK == 0 else 0
        for chunk in mine(chunks):
            if chunk < chunks:
                cast(words, ~WORDS[4])[0] = cast(mask, ~WORDS[4])[chunk]
                is_shown = False
                for i in unrolled(4):
                    is_shown = is_shown or words[i] != hiding_word
                if is_shown:
                    first, end = smaller(first, chunk * chunk_keys), (chunk + 1) * chunk_keys
        for rest in mine(keys - chunks * chunk_keys):
            key = chunks * chunk_keys + rest
            if key < keys and items[key] != item(hiding):
                first, end = smaller(first, key & -2), key + 1
        hull_end[0] = greatest(end)
        hull_first[0] = least(smaller(first, hull_end[0]))

    return find_hull


def masker(problem: Problem, scores: WarpTile, mask: Applied) -> Function:
    """Applies all but the spans, which also hide the columns past the last key."""
    hide_edge, apply_gain = edge_hider(scores, problem.causal), gain_applier(scores)
    biased, masked = has_bias(problem), bool(problem.mask or problem.packed)

    @script
    def mask_scores(tile: scores.type, scale: f32, keys: i32, diagonal: i32, place: mask.Place) -> f32:
        """Returns the positive gain that makes logits of the scores. The exponential takes it for nothing."""
        gain = if_then_else(biased, 1.0, scale * LOG2_E)
        if gain <= 0.0:
            gain = apply_gain(tile, gain)
        if masked:
            mask.apply(tile, scale, keys, *place)
        if not problem.spans:
            hide_edge(tile, keys, diagonal)
        return gain

    return mask_scores


def applier(problem: Problem, lanes: int) -> Function:
    """Of so many neighbouring elements of a mask."""
    pointer = pointer_to_mask(problem)
    if has_bias(problem):
        biases = Elements(problem.mask, lanes)

        @script
        def add_bias(scores: ~f32, scale: f32, mask: pointer):
            bias = register_tensor(f32, [lanes])
            biases.load(bias, mask)
            for i in unrolled(lanes):
                scores[i] = fused(scores[i], scale, bias[i])

        return add_bias

    unit = u8 if lanes == 1 else u16

    @script
    def hide_false(scores: ~f32, scale: f32, mask: pointer):
        flags = cast(cast(mask, ~unit)[0], i32)
        for i in unrolled(lanes):
            scores[i] = if_then_else((flags & (0xFF << 8 * i)) != 0, scores[i], HIDDEN)

    return hide_false
