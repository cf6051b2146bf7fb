"""The keys that each row of a tile sees. A tile's spans are clamped once, and then lie in shared memory."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, register_tensor, repeat, spatial, u32

from _hpex_kernels.attention.cuda.masks import HIDDEN
from _hpex_kernels.attention.cuda_schedule import SPAN_BYTES
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS
from _hpex_kernels.lib.cuda.reduce import WARP, reduce_lanes, vote
from _hpex_kernels.lib.cuda.shared_tile import THREAD, shared_at
from _hpex_kernels.lib.cuda.warp_tile import LANE, LANE_COLUMN, WarpTile
from _hpex_kernels.lib.script import larger, script, smaller, unrolled


def _clamped(key: Expr, keys: Expr) -> Expr:
    return smaller(larger(key, 0), keys)


@script
def load_span(span: ~i32, start: i32, row: i32):
    """From the clamped spans at `start`."""
    cast(span, ~WORDS[2])[0] = shared_at(start + row * SPAN_BYTES, WORDS[2])[0]


def span_reader(tile_rows: int) -> Function:
    """Copies a tile's spans, and gives every thread their hull: the least range that holds all the keys in sight.

    If there are none, the hull ends before it starts. Rows past the last repeat its span.
    """
    least, greatest = reduce_lanes(smaller, WARP, i32), reduce_lanes(larger, WARP, i32)

    @script
    def read_spans(target: ~i32, hull_first: ~i32, hull_end: ~i32, spans: ~i32, stride: i64, rows: i32, keys: i32):
        lowest, highest = keys, 0
        for row in (repeat(ceil_div(tile_rows, WARP), attrs="u") * spatial(WARP)).on(LANE):
            if row < tile_rows:
                span, clamped = spans + smaller(row, rows - 1) * stride, register_tensor(i32, [2])
                first, end = _clamped(span[0], keys), _clamped(span[1], keys)
                if first < end:
                    lowest, highest = smaller(lowest, first), larger(highest, end)
                if THREAD < WARP:
                    clamped[0], clamped[1] = first, end
                    cast(target, ~WORDS[2])[row] = cast(clamped, ~WORDS[2])[0]
        hull_first[0], hull_end[0] = least(lowest), greatest(highest)

    return read_spans


def core_finder(tile_rows: int) -> Function:
    """Gives every lane the range of keys that all the spans at `start` hold. `tile_rows` is a multiple of 32."""
    least, greatest = reduce_lanes(smaller, WARP, i32), reduce_lanes(larger, WARP, i32)

    @script
    def find_core(core_first: ~i32, core_end: ~i32, start: i32):
        span, first, end = register_tensor(i32, [2]), 0, i32.max_value
        for row in (repeat(tile_rows // WARP, attrs="u") * spatial(WARP)).on(LANE):
            load_span(span, start, row)
            first, end = larger(first, span[0]), smaller(end, span[1])
        core_first[0], core_end[0] = greatest(first), least(end)

    return find_core


def span_hider(scores: WarpTile) -> Function:
    """`hide_outside(tile, start, first_row, key)`, for a warp's rows of the spans at `start` and its first key."""

    @script
    def hide_outside(tile: scores.type, start: i32, first_row: i32, key: i32):
        spans, is_edge = register_tensor(i32, [scores.lane_rows, 2]), False
        for r in unrolled(scores.lane_rows):
            load_span(~spans[r, 0], start, first_row + scores.row(r))
            is_edge = is_edge or spans[r, 0] > key or spans[r, 1] < key + scores.columns
        if vote(is_edge) != 0:
            for r in unrolled(scores.lane_rows):
                first, length = spans[r, 0] - key - LANE_COLUMN, cast(larger(spans[r, 1] - spans[r, 0], 0), u32)
                for c in unrolled(scores.lane_columns):  # a column before the first wraps around
                    tile[r, c] = tile[r, c] if cast(scores.past_first_column(c) - first, u32) < length else HIDDEN

    return hide_outside
