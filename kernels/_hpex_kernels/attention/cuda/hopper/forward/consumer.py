"""What a consumer of the forward kernel does.

A step starts the product of the queries with its keys, and behind it that of the last step's weights with their values.
The softmax of the first then runs while the tensor cores work on the second, and after that on another consumer's.
"""

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u8, u32

from _hpex_kernels.attention.cuda.extras import statistics_keeper
from _hpex_kernels.attention.cuda.hopper.forward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.forward.work import SizeTypes, Work
from _hpex_kernels.attention.cuda.hopper.maps import heads_copy
from _hpex_kernels.attention.cuda.masks import edge_hider
from _hpex_kernels.attention.cuda.softmax import OnlineSoftmax, gain_applier, normalizer
from _hpex_kernels.attention.cuda.spans import span_hider
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cuda.hopper.copies import await_stores, commit_stores
from _hpex_kernels.lib.cuda.hopper.products import (
    WARP_ROWS,
    Held,
    Matrix,
    await_earlier_products,
    await_products,
    commit,
    fence,
    pinner,
    product,
    word_stager,
)
from _hpex_kernels.lib.cuda.hopper.roles import Turns, proxy_fence, sync_consumer
from _hpex_kernels.lib.cuda.maths import LOG2_E
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.cuda.warp_tile import WarpTile
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS, WARPGROUP

_STORES = THREAD % WARPGROUP == 0
_Position = meta.types([~i32, i32, i32, i32, i32])
"""A work's fields and number, the warp, the step's first key, and how many keys there are."""


def _hider(problem: Problem, layout: Layout, scores: WarpTile) -> Function:
    hide_edge, hide_outside = edge_hider(scores, problem.causal), span_hider(scores)

    @script
    def hide(tile: scores.type, position: _Position):
        fields, number, warp, key, keys = position
        work = Work.at(fields, problem)
        if key > work.core_end - scores.columns or (problem.spans and key < work.core_first):
            if problem.spans:
                hide_outside(tile, layout.works.annex(number), warp * WARP_ROWS, key)
            else:
                hide_edge(tile, keys - key, work.first_query + warp * WARP_ROWS - key)

    return hide


class _Steps:
    """The parts of one step. Each `start_` commits a group of products, and its `end_` comes after the wait for it."""

    def __init__(self, problem: Problem, tiles: HopperTiles, layout: Layout):
        self.scores = scores = WarpTile(WARP_ROWS, tiles.keys)
        self.outputs = outputs = WarpTile(WARP_ROWS, layout.values.width)
        self.weights = weights = Held(scores, problem.dtype)
        self.softmax = softmax = OnlineSoftmax(problem, scores, outputs, is_lean=False)
        keys, values, pin_scores, pin_sums = layout.key_pipe, layout.value_pipe, pinner(scores), pinner(outputs)
        multiply_keys = product(scores, Matrix(layout.queries), Matrix(layout.keys), overwrites=True)
        add_values = product(outputs, weights, Matrix(layout.values, transposed=True))
        apply_gain, hide = gain_applier(scores), _hider(problem, layout, scores)

        @script
        def start_scores(tile: scores.type, queries: i32, turn: u32):
            fence()
            multiply_keys(tile, queries, keys.place(turn))
            commit()

        @script
        def end_scores(tile: scores.type, turn: u32):
            pin_scores(tile)
            keys.release(turn)

        @script
        def start_values(sums: outputs.type, words: weights.type, turn: u32):
            values.await_filled(turn)
            pin_sums(sums)
            weights.pin(words)
            fence()
            add_values(sums, words, values.place(turn))
            commit()

        @script
        def end_values(sums: outputs.type, turn: u32):
            pin_sums(sums)
            values.release(turn)

        @script
        def weigh(tile: scores.type, fades: ~f32, tops: ~f32, totals: ~f32, scale: f32, position: _Position):
            """Turns scores into weights. The sums are still in flight, so their `fades` are left to the caller."""
            gain = scale * LOG2_E
            if gain <= 0.0:
                gain = apply_gain(tile, gain)
            hide(tile, *position)
            for r in unrolled(scores.lane_rows):
                fades[r] = softmax.raise_top(tile, r, gain, tops, totals)
            softmax.weigh(tile, gain, tops, totals)
            pin_scores(tile)

        self.start_scores, self.end_scores, self.weigh = start_scores, end_scores, weigh
        self.start_values, self.end_values = start_values, end_values


def _output_writer(problem: Problem, layout: Layout, outputs: WarpTile) -> Function:
    rounded, copy = Held(outputs, problem.dtype), heads_copy(layout.outputs)
    stage = word_stager(rounded, layout.outputs)

    @script
    def write_output(out_map: ~u8, start: i32, sums: outputs.type, totals: ~f32, warp: i32, fields: ~i32):
        """It only starts the store, from the place of the consumer's queries."""
        work, consumer, words = Work.at(fields, problem), warp // CONSUMER_WARPS, register_tensor(u32, rounded.shape)
        for r in unrolled(outputs.lane_rows):
            factor = normalizer(totals[r])
            for c in unrolled(outputs.lane_columns):
                sums[r, c] *= factor
        rounded.pack(words, sums)
        sync_consumer(consumer)
        stage(start, warp % CONSUMER_WARPS * WARP_ROWS, words)
        proxy_fence()
        sync_consumer(consumer)
        if _STORES:
            copy.store(out_map, start, 0, work.first_query + consumer * CONSUMER_ROWS, work.head, work.sequence)
            commit_stores()

    return write_output


def consumer_loop(problem: Problem, tiles: HopperTiles, layout: Layout) -> Function:
    steps, turns = _Steps(problem, tiles, layout), Turns(tiles.consumers, tiles.takes_turns)
    scores, outputs, weights, softmax = steps.scores, steps.outputs, steps.weights, steps.softmax
    write_output, keep_statistics = _output_writer(problem, layout, outputs), statistics_keeper(scores)

    @script
    def free_queries(number: i32):
        if _STORES and number >= 0:
            await_stores()
            layout.query_pipe.release(cast(number, u32))

    @script
    def consume(out_map: ~u8, kept: ~f32, scale: f32, warp: i32, sizes: SizeTypes):
        _, kv_heads, group, queries, keys = sizes
        tile, sums = register_tensor(f32, scores.shape), register_tensor(f32, outputs.shape)
        words, fields = register_tensor(u32, weights.shape), register_tensor(i32, [Work.size(problem)])
        tops, totals, fades = register_tensor(f32, [2]), register_tensor(f32, [2]), register_tensor(f32, [2])
        work, consumer, number, turn = Work.at(fields, problem), warp // CONSUMER_WARPS, 0, u32(0)
        turns.begin(consumer)
        while layout.works.take(fields, number):
            place, first_row = layout.own_place(cast(number, u32), consumer), work.first_query + warp * WARP_ROWS
            layout.query_pipe.await_filled(cast(number, u32))
            layout.key_pipe.await_filled(turn)
            steps.start_scores(tile, place, turn)
            if tiles.query_stages > 1:  # the last output has had time to leave
                free_queries(number - 1)
            softmax.start(sums, tops, totals)
            await_products()
            steps.end_scores(tile, turn)
            steps.weigh(tile, fades, tops, totals, scale, fields, number, warp, work.first_key, keys)
            weights.pack(words, tile)

            key, last_key = cast(work.first_key, i32), work.first_key + (work.steps - 1) * tiles.keys
            while key < last_key:
                key += tiles.keys
                turn += u32(1)
                layout.key_pipe.await_filled(turn)
                turns.take(consumer)
                steps.start_scores(tile, place, turn)
                steps.start_values(sums, words, turn)
                turns.give(consumer)
                await_earlier_products()
                steps.end_scores(tile, turn)
                steps.weigh(tile, fades, tops, totals, scale, fields, number, warp, key, keys)
                # These values are here. But a wait is a loop, which keeps ptxas from moving the next one ahead of the
                # exponentials.
                layout.value_pipe.await_filled(turn)
                await_products()
                steps.end_values(sums, turn)
                for r, c in outputs.registers():
                    sums[r, c] *= fades[r]
                weights.pack(words, tile)

            turn += u32(1)
            steps.start_values(sums, words, turn)
            layout.works.release(number)
            softmax.finish(totals)
            if problem.keeps == "statistics":
                head_row = (cast(work.sequence, i64) * kv_heads * group + work.head) * queries
                keep_statistics(kept + 2 * head_row, first_row, queries, tops, totals)
            await_products()
            steps.end_values(sums, turn)
            write_output(out_map, place, sums, totals, warp, fields)
            if tiles.query_stages == 1:
                free_queries(number)
            number += 1
        turns.end(consumer)
        await_stores()

    return consume
