"""What both sweeps do with one tile of queries and one of keys: load them, and find their weights P and dS.

In shared memory the queries' side is Q, dO and the notes, and the keys' side is K and V. A `Meeting` says where the
two sides lie, and where they come from. The scores are laid out and computed as in the forward pass, so they have the
same bits and the same dropout.
"""

from typing import Any

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32, i32, i64, meta, register_tensor, u32
from hidet.lang.cuda import syncthreads

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import DELTA, RECIPROCAL, TOP, Layout, fetcher
from _hpex_kernels.attention.cuda.extras import dropper, score_keeper
from _hpex_kernels.attention.cuda.masks import masker
from _hpex_kernels.attention.cuda.softcap import capper, factor_of
from _hpex_kernels.attention.cuda.softmax import exponential, fused, gain_applier, huge_top_finder, magnitude
from _hpex_kernels.attention.cuda.spans import span_hider
from _hpex_kernels.attention.cuda_backward_schedule import ROW_NOTE_BYTES
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, THREAD, Index, shared_at
from _hpex_kernels.lib.cuda.tile_copy import commit_copies, copy_chunk, wait_for_copies
from _hpex_kernels.lib.cuda.warp_tile import RowProduct
from _hpex_kernels.lib.lanewise import larger_size
from _hpex_kernels.lib.script import script, smaller, unrolled

Meeting: Any = meta.types([i32] * 7)
"""The starts of the two sides, then the sequence, the head, its head of keys, the first query and the first key."""


@script
def await_copies():
    """The barrier also tells that every warp is done with the step before."""
    commit_copies()
    wait_for_copies(0)
    syncthreads()


class Step:
    """`fetch_queries` and `fetch_keys` start the load of a side. `differentiate` leaves dS, and P, in shared memory."""

    def __init__(self, layout: Layout):
        self.layout, self._scores = layout, layout.scores.part
        self.grads_offset, self._notes_offset = layout.queries.bytes, layout.queries.bytes + layout.grads.bytes
        self._values_offset = 0 if layout.tiles.cramped else layout.keys.bytes
        self.fetch_queries = self._query_fetcher()
        self.fetch_keys, self._swap_in = self._key_fetchers()
        self._find_logits, self._weigh = self._logit_finder(), self._weigher()

    def _note(self, query_side: Expr, r: Expr, field: int) -> Expr:
        row = self.layout.scores.first_row + self._scores.row(r)
        return shared_at(query_side + self._notes_offset, f32)[self.layout.note_index(field, row)]

    def _query_fetcher(self) -> Function:
        layout, problem, tiles = self.layout, self.layout.problem, self.layout.tiles
        fetch_q = fetcher(layout.queries, problem.head, tiles.threads, problem.aligned)
        fetch_grad = fetcher(layout.grads, problem.value_head, tiles.threads, problem.aligned)
        note_chunks = tiles.note_bytes(problem) // CHUNK
        assert note_chunks <= tiles.threads

        @script
        def fetch_queries(start: i32, sequence: i32, head: i32, tile: i32, arguments: layout.Parameters):
            call, first_query = named(arguments), tile * tiles.rows
            own, rows = [sequence, head, first_query], call.queries - first_query
            fetch_q(start, call.q.at(*own), call.q.stride, rows)
            fetch_grad(start + self.grads_offset, call.grad.at(*own), call.grad.stride, rows)
            if note_chunks > THREAD:
                notes = layout.notes(call, layout.query_tile(call, sequence, head, tile))
                copy_chunk(start + self._notes_offset + THREAD * CHUNK, notes + THREAD * (CHUNK // 4), True)

        return fetch_queries

    def _key_fetchers(self) -> tuple[Function, Function]:
        layout, problem, tiles = self.layout, self.layout.problem, self.layout.tiles
        fetch_k = fetcher(layout.keys, problem.head, tiles.threads, problem.aligned)
        fetch_v = fetcher(layout.values, problem.value_head, tiles.threads, problem.aligned)

        @script
        def fetch_one(values: bool, start: i32, sequence: i32, kv_head: i32, key: i32, arguments: layout.Parameters):
            call, shared = named(arguments), [sequence, kv_head, key]
            if values:
                fetch_v(start + self._values_offset, call.v.at(*shared), call.v.stride, call.keys - key)
            else:
                fetch_k(start, call.k.at(*shared), call.k.stride, call.keys - key)

        @script
        def fetch_keys(start: i32, sequence: i32, kv_head: i32, first_key: i32, arguments: layout.Parameters):
            fetch_one(False, start, sequence, kv_head, first_key, *arguments)
            if not tiles.cramped:
                fetch_one(True, start, sequence, kv_head, first_key, *arguments)

        @script
        def swap_in(values: bool, meeting: Meeting, arguments: layout.Parameters):
            """In cramped tiles the values replace the keys for the one product that needs them."""
            _, key_side, sequence, _, kv_head, _, first_key = meeting
            syncthreads()
            fetch_one(values, key_side, sequence, kv_head, first_key, *arguments)
            await_copies()

        return fetch_keys, swap_in

    def _logit_finder(self) -> Function:
        layout, problem, scores = self.layout, self.layout.problem, self._scores
        warp_row, warp_key = layout.scores.first_row, layout.scores.first_column
        product = RowProduct(scores, layout.queries, layout.keys, held=False)
        mask_scores, hide_outside = masker(problem, scores, layout.mask), span_hider(scores)
        cap_scores, Slopes = capper(problem, scores), meta.types([scores.type] * problem.capped)
        spans_offset = self._notes_offset + layout.tiles.rows * ROW_NOTE_BYTES

        @script
        def find_logits(tile: scores.type, meeting: Meeting, arguments: layout.Parameters, cap_slopes: Slopes) -> f32:
            """Returns the gain that is left to apply. With a cap, it also gives that function's derivatives."""
            query_side, key_side, sequence, head, _, first_query, first_key = meeting
            call, key, words = named(arguments), first_key + warp_key, register_tensor(u32, product.words_shape)
            scores.clear(tile)
            product.multiply(tile, words, query_side, warp_row, key_side, warp_key)
            if problem.capped:
                cap_scores(tile, call.scale, *call.cap)
                for r, c in scores.registers():
                    cap_slopes[0][r, c] = fused(-tile[r, c], tile[r, c], 1.0)

            mask_rows = register_tensor(i64, [scores.lane_rows])
            for r in unrolled(scores.lane_rows):  # rows past the last read its mask again
                mask_rows[r] = smaller(first_query + warp_row + scores.row(r), call.queries - 1) * call.mask.stride
            paired = layout.mask.has_aligned_pairs(*call.mask)
            masking = [call.mask.at(sequence, head, 0) + key, mask_rows, paired]
            edges = [call.keys - key, first_query + warp_row - key]
            gain = mask_scores(tile, factor_of(call.scale, call.cap), *edges, *masking)
            if problem.spans:
                hide_outside(tile, query_side + spans_offset, warp_row, key)
            return gain

        return find_logits

    def _weigher(self) -> Function:
        scores, exp = self._scores, exponential(self.layout.problem)
        apply_gain, has_huge_top = gain_applier(scores), huge_top_finder(scores)

        @script
        def weigh(tile: scores.type, gain: f32, query_side: i32):
            tops = register_tensor(f32, [scores.lane_rows])
            for r in unrolled(scores.lane_rows):
                tops[r] = self._note(query_side, r, TOP)
            if has_huge_top(tops):
                gain = apply_gain(tile, gain)
                for r, c in scores.registers():  # one last place too many could overflow
                    tile[r, c] = tops[r] if tile[r, c] > tops[r] else tile[r, c]
            for r in unrolled(scores.lane_rows):
                reciprocal = self._note(query_side, r, RECIPROCAL)
                for c in unrolled(scores.lane_columns):
                    tile[r, c] = exp(fused(tile[r, c], gain, -tops[r])) * reciprocal

        return weigh

    def _chain_rule(self) -> Function:
        problem, scores = self.layout.problem, self._scores

        @script
        def apply_chain_rule(weights: scores.type, slopes: scores.type, query_side: i32, boost: f32):
            """Turns dO V^T into dS. The weights that dropout has marked with their sign become 0."""
            for r in unrolled(scores.lane_rows):
                delta = self._note(query_side, r, DELTA)
                for c in unrolled(scores.lane_columns):
                    if problem.dropout:
                        weight = weights[r, c]
                        weights[r, c] = 0.0 if weight < 0.0 else weight
                        slopes[r, c] = fused(weights[r, c] * boost, slopes[r, c], -delta * magnitude(weight))
                    else:
                        slopes[r, c] = weights[r, c] * (slopes[r, c] - delta)

        return apply_chain_rule

    def differentiator(self, slopes_start: Index, weights_start: Index | None = None) -> Function:
        """`differentiate(*meeting, *arguments)` ends with a barrier. If it stages the weights, it keeps `dscores`,
        and for a scaled problem also takes a pointer to the largest magnitude of dS that the thread has seen."""
        layout, problem, cramped, scores = self.layout, self.layout.problem, self.layout.tiles.cramped, self._scores
        warp_row, warp_key, works = layout.scores.first_row, layout.scores.first_column, layout.scores.works
        product = RowProduct(scores, layout.grads, layout.values, held=False)
        drop, keep = dropper(scores, lambda weight: -weight), score_keeper(scores)
        apply_chain_rule, stage = self._chain_rule(), layout.scores.operand_stager(layout.weights)
        stages_weights = weights_start is not None
        measures = stages_weights and problem.is_scaled

        @script
        def differentiate(meeting: Meeting, arguments: layout.Parameters, ds_size: meta.types([~f32] * measures)):
            query_side, key_side, sequence, head, _, first_query, first_key = meeting
            call, key, words = named(arguments), first_key + warp_key, register_tensor(u32, product.words_shape)
            weights, slopes = register_tensor(f32, scores.shape), register_tensor(f32, scores.shape)
            if problem.capped:
                cap_slopes = register_tensor(f32, scores.shape)
            if works:
                if problem.capped:
                    self._weigh(weights, self._find_logits(weights, *meeting, *arguments, cap_slopes), query_side)
                else:
                    self._weigh(weights, self._find_logits(weights, *meeting, *arguments), query_side)
                if problem.dropout:
                    drop(weights, call.seed[0], call.threshold, sequence, head, first_query + warp_row, key)
            if cramped:
                self._swap_in(True, *meeting, *arguments)
            if works:
                scores.clear(slopes)
                grads, values = query_side + self.grads_offset, key_side + self._values_offset
                product.multiply(slopes, words, grads, warp_row, values, warp_key)
                apply_chain_rule(weights, slopes, query_side, call.boost)
                if problem.capped:  # a mask is added after the cap, so `dscores` goes without its slope
                    for r, c in scores.registers():
                        cap_slopes[r, c] *= slopes[r, c]
                    stage(slopes_start, cap_slopes)
                else:
                    stage(slopes_start, slopes)
                if measures:
                    for r, c in scores.registers():
                        ds_size[0][0] = larger_size(ds_size[0][0], slopes[r, c])
                if stages_weights:
                    stage(weights_start, weights)
                    if problem.keeps == "scores":
                        dscores = call.dscores + call.row(sequence, head, 0) * call.keys
                        keep(slopes, 1.0, dscores, call.queries, call.keys, first_query + warp_row, key)
            if cramped:
                self._swap_in(False, *meeting, *arguments)
            syncthreads()

        return differentiate
