"""Dropout and kept scores for a warp's tile, and how they and the spans join the forward sweep."""

from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u32

from _hpex_kernels.attention.cuda.softmax import has_bias, normalizer
from _hpex_kernels.attention.cuda.spans import span_hider
from _hpex_kernels.attention.cuda_schedule import Tiles
from _hpex_kernels.attention.dropout import RUN_CALLS, RUN_KEYS
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import LOG2_E
from _hpex_kernels.lib.cuda.note import Note
from _hpex_kernels.lib.cuda.shared_tile import Index
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN, WarpTile
from _hpex_kernels.lib.philox import philox
from _hpex_kernels.lib.script import script, unrolled

_NOTE = Note(i64, i64, *[i32] * 7)


def dropper(scores: WarpTile, dropped: Callable[[Expr], Expr | float]) -> Function:
    """Replaces each weight that dropout does not keep with `dropped(weight)`. A tile is whole runs, or half of one."""
    run_words = min(scores.columns, RUN_KEYS) // 8

    @script
    def drop(tile: scores.type, seed: i64, threshold: i32, sequence: i32, head: i32, query: i32, key: i32):
        words = register_tensor(u32, [4])
        for run, r in unrolled(ceil_div(scores.columns, RUN_KEYS), scores.lane_rows):
            words[0] = (cast(key, u32) // RUN_KEYS + run) * RUN_CALLS + LANE_COLUMN // 2
            words[1], words[2], words[3] = query + scores.row(r), head, sequence
            philox(words, seed)
            if scores.columns < RUN_KEYS and key % RUN_KEYS != 0:
                words[0], words[1] = words[2], words[3]
            for word, half in unrolled(run_words, 2):
                c, bits = 2 * (run * run_words + word) + half, cast(words[word] >> 16 * half & 0xFFFF, i32)
                tile[r, c] = tile[r, c] if bits >= threshold else dropped(tile[r, c])

    return drop


def score_keeper(scores: WarpTile) -> Function:
    """Stores a multiple of the tile in a dense matrix of `rows` and `keys`."""

    @script
    def keep(tile: scores.type, factor: f32, matrix: ~f32, rows: i32, keys: i32, first_row: i32, key: i32):
        for r in unrolled(scores.lane_rows):
            row = first_row + scores.row(r)
            mine = matrix + cast(row, i64) * keys + (key + LANE_COLUMN)
            for c in unrolled(scores.lane_columns):
                if row < rows and scores.past_first_column(c) < keys - key - LANE_COLUMN:
                    mine[scores.past_first_column(c)] = tile[r, c] * factor

    return keep


def statistics_keeper(scores: WarpTile) -> Function:
    pairs = Elements("float32", 2)

    @script
    def keep_rows(kept: ~f32, first_row: i32, rows: i32, tops: ~f32, totals: ~f32):
        pair = register_tensor(f32, [2])
        for r in unrolled(scores.lane_rows):
            row = first_row + scores.row(r)
            if LANE_COLUMN == 0 and row < rows:
                pair[0], pair[1] = tops[r], normalizer(totals[r])
                pairs.store(kept + 2 * cast(row, i64), pair)

    return keep_rows


class Extras:
    """What training adds to the forward kernel. It calls `note` before the sweep and `keep_statistics` after it, and
    the sweep calls `amend_scores` after its masks and `amend_weights` after its sums."""

    def __init__(self, problem: Problem, tiles: Tiles, scores: WarpTile, warp_row: Index):
        hide_outside, keep, drop = span_hider(scores), score_keeper(scores), dropper(scores, lambda weight: 0.0)
        spans, keep_rows = tiles.span_start(problem), statistics_keeper(scores)
        start = spans + tiles.span_bytes(problem)
        kept, seed, kept_rows, keys, threshold, sequence, head, first_query, first_key = _NOTE.at(start)

        @script
        def note(kept: ~f32, rows: i32, keys: i32, seed: ~i64, threshold: i32, position: meta.types([i32] * 4)):
            """`kept` points at the block's `rows`. The position is its sequence, head, first query and first key."""
            bits = cast(0, i64)
            if problem.dropout:
                bits = seed[0]
            _NOTE.write(start, cast(kept, i64), bits, rows, keys, threshold, *position)

        @script
        def amend_scores(tile: scores.type, scale: f32, key: i32):
            if problem.spans:
                hide_outside(tile, spans, warp_row, first_key + key)
            if problem.keeps == "scores":
                # Masking has applied the scale with a bias, and the whole gain if that is not positive.
                factor = 1.0 if has_bias(problem) else scale if scale > 0.0 else 1 / LOG2_E
                keep(tile, factor, cast(kept, ~f32), kept_rows, keys, warp_row, first_key + key)

        @script
        def amend_weights(tile: scores.type, key: i32):
            if problem.dropout:
                drop(tile, seed, threshold, sequence, head, first_query + warp_row, first_key + key)

        @script
        def keep_statistics(tops: ~f32, totals: ~f32):
            keep_rows(cast(kept, ~f32), warp_row, kept_rows, tops, totals)

        self.note, self.keep_statistics = note, keep_statistics
        self.amend_scores, self.amend_weights = amend_scores, amend_weights
