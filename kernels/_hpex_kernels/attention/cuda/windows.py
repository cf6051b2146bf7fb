"""Hides from a packed problem's queries the keys outside their windows. It takes the place of a mask."""

from hidet.ir.expr import Expr
from hidet.lang import f32, i32, meta, u8

from _hpex_kernels.attention.cuda.masks import HIDDEN
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN, WarpTile
from _hpex_kernels.lib.script import script, unrolled


class Windows:
    """A sweep's `Arguments` are the first key and the end of each of the lane's rows, counted from its own first."""

    def __init__(self, scores: WarpTile):
        self.pointer, self.Arguments, self.Place = ~u8, meta.types([~i32, ~i32]), meta.types([i32, ~i32, ~i32])

        @script
        def apply(tile: scores.type, scale: f32, keys: i32, key: i32, firsts: ~i32, ends: ~i32):
            for r in unrolled(scores.lane_rows):
                if firsts[r] > key or ends[r] < key + scores.columns:
                    first, end = firsts[r] - key - LANE_COLUMN, ends[r] - key - LANE_COLUMN
                    for c in unrolled(scores.lane_columns):
                        column = scores.past_first_column(c)
                        tile[r, c] = tile[r, c] if first <= column and column < end else HIDDEN

        self.apply = apply

    @staticmethod
    def place(step: Expr, key: Expr, firsts: Expr, ends: Expr) -> list[Expr]:
        return [key, firsts, ends]
