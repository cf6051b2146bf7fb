"""What a consumer of the key sweep does. It keeps dK and dV for 64 keys, and a step has five products:

    the tensor cores work on    K Q^T    V dO^T    P^T dO                  dS K    dS^T Q
    while the threads                    find P    find dS and share it            send dQ

dS K sums over both consumers' keys, and each takes half of its result.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, register_tensor, u8, u32
from hidet.lang.cuda import syncwarp

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.backward.outbox import fragment_storer, row_sender, share_sender
from _hpex_kernels.attention.cuda.hopper.backward.places import Places
from _hpex_kernels.attention.cuda.hopper.backward.weights import Sight, chain_rule, huge_top_finder, key_hider, weigher
from _hpex_kernels.attention.cuda.hopper.backward.work import Work, advancer
from _hpex_kernels.lib.cuda.hopper.copies import await_stores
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
from _hpex_kernels.lib.cuda.hopper.roles import FREE_BARRIER, proxy_fence, wait_at_barrier
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.cuda.warp_tile import WarpTile
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS


class _Products:
    """Each `start_` commits one group."""

    def __init__(self, layout: Layout, places: Places):
        self._layout, self._splits_queries = layout, layout.tiles.rows > CONSUMER_ROWS
        self.scores = scores = WarpTile(WARP_ROWS, layout.tiles.rows)
        self.sums = sums = WarpTile(WARP_ROWS, layout.tiles.head)
        self.share = share = WarpTile(WARP_ROWS, CONSUMER_ROWS)
        self.rounded = rounded = Held(scores, layout.problem.dtype)
        # Values have the shape of keys, and dO that of queries.
        keys, pin_sums = Matrix(layout.keys), pinner(sums)
        all_slopes, all_keys = Matrix(places.slopes, transposed=True), Matrix(layout.keys, transposed=True)
        multiply_rows = product(scores, keys, Matrix(layout.queries), overwrites=True)
        add_rows = product(sums, rounded, Matrix(layout.queries, transposed=True))
        multiply_keys = product(share, all_slopes, all_keys, overwrites=True)

        @script
        def start_scores(tile: scores.type, key_side: i32, query_side: i32, consumer: i32):
            fence()
            multiply_rows(tile, keys.part(key_side, consumer * CONSUMER_ROWS), query_side)
            commit()

        @script
        def start_sums(totals: sums.type, words: rounded.type, query_side: i32):
            pin_sums(totals)
            rounded.pin(words)
            fence()
            add_rows(totals, words, query_side)
            commit()

        @script
        def start_share(tile: share.type, slopes: i32, consumer: i32):
            first_query, first_channel = self._corner(consumer)
            fence()
            multiply_keys(tile, all_slopes.part(slopes, first_query), all_keys.part(places.keys, first_channel))
            commit()

        self.start_scores, self.start_sums, self.start_share = start_scores, start_sums, start_share

    def _corner(self, consumer: Expr) -> list[Expr | int]:
        """The first query and channel of a consumer's half of dQ."""
        return [consumer * CONSUMER_ROWS, 0] if self._splits_queries else [0, consumer * CONSUMER_ROWS]

    def share_offset(self, warp: Expr) -> Expr:
        """In a tile's sums of dQ, where the warp's fragments lie together."""
        first_query, first_channel = self._corner(warp // CONSUMER_WARPS)
        return (first_query + warp % CONSUMER_WARPS * WARP_ROWS) * self._layout.tiles.head + first_channel * WARP_ROWS


def _sweeper(layout: Layout, places: Places, products: _Products) -> Function:
    scores, sums, share, rounded = products.scores, products.sums, products.share, products.rounded
    has_huge_top, weigh = huge_top_finder(scores, places), weigher(scores, places)
    hide_keys, apply_chain_rule = key_hider(scores, layout.problem.causal), chain_rule(scores, places)
    stage_slopes, send_share = word_stager(rounded, places.slopes), share_sender(share)
    pin_scores, pin_sums, pin_share = pinner(scores), pinner(sums), pinner(share)
    spans, sight, advance = layout.problem.spans, Sight(scores, places), advancer(layout)
    # With more queries, the registers do not hold a rounded P beside both tiles of scores.
    starts_dv_early = scores.columns <= 64

    @script
    def meet(dk: sums.type, dv: sums.type, fields: ~i32, turn: u32, warp: i32, arguments: layout.Parameters):
        call, work, consumer = named(arguments), Work.at(fields), warp // CONSUMER_WARPS
        weights, slopes = register_tensor(f32, scores.shape), register_tensor(f32, scores.shape)
        weight_words, slope_words = register_tensor(u32, rounded.shape), register_tensor(u32, rounded.shape)
        dq, key = register_tensor(f32, share.shape), work.first_key + warp * WARP_ROWS
        products.start_scores(weights, places.keys, places.queries(turn), consumer)
        products.start_scores(slopes, places.values, places.grads(turn), consumer)
        is_huge = has_huge_top(turn)
        if spans:
            is_edge = sight.misses_any(turn, key, key + WARP_ROWS)
        await_earlier_products()
        pin_scores(weights)
        weigh(weights, call.scale, is_huge, turn)
        if not spans:
            hide_keys(weights, call.keys - key, key - work.tile * scores.columns)
        elif is_edge:
            sight.hide_outside(weights, turn, key)

        if starts_dv_early:
            rounded.pack(weight_words, weights)
            products.start_sums(dv, weight_words, places.grads(turn))
            await_earlier_products()
        else:
            await_products()
        pin_scores(slopes)
        apply_chain_rule(slopes, weights, turn)
        rounded.pack(slope_words, slopes)
        if not starts_dv_early:
            rounded.pack(weight_words, weights)
            products.start_sums(dv, weight_words, places.grads(turn))
        stage_slopes(places.slopes_start(turn), warp * WARP_ROWS, slope_words)
        proxy_fence()
        wait_at_barrier(FREE_BARRIER, layout.tiles.threads)

        products.start_share(dq, places.slopes_start(turn), consumer)
        products.start_sums(dk, slope_words, places.queries(turn))
        await_earlier_products()
        pin_share(dq)
        dq_sums = layout.dq_sums(call, layout.query_tile(call, work.sequence, work.head, work.tile))
        send_share(dq_sums + products.share_offset(warp), places.outbox(warp), dq)
        advance(fields, *arguments)
        await_products()
        pin_sums(dk)
        pin_sums(dv)

    @script
    def sweep(dk: sums.type, dv: sums.type, fields: ~i32, first_turn: u32, warp: i32, arguments: layout.Parameters):
        work = Work.at(fields)
        for step in range(work.steps):
            turn = first_turn + cast(step, u32)
            places.query_pipe.await_filled(turn)
            # Only spans that go back and forth leave gaps. All warps ask about the block's keys, so they agree.
            if not spans or sight.sees_any(turn, work.first_key, work.first_key + layout.tiles.keys):
                meet(dk, dv, fields, turn, warp, *arguments)
            else:
                advance(fields, *arguments)
            places.query_pipe.release(turn)

    return sweep


def consumer_loop(layout: Layout, places: Places, outgoing: SharedTile) -> Function:
    products = _Products(layout, places)
    sums, sweep = products.sums, _sweeper(layout, places, products)
    send_rows, store_fragments = row_sender(sums, outgoing), fragment_storer(sums)

    @script
    def consume(dk_map: ~u8, dv_map: ~u8, warp: i32, arguments: layout.Parameters):
        dk, dv = register_tensor(f32, sums.shape), register_tensor(f32, sums.shape)
        fields, number, turn = register_tensor(i32, [len(Work._fields)]), 0, u32(0)
        call, work = named(arguments), Work.at(fields)
        while places.works.take(fields, number):
            places.works.release(number)
            sums.clear(dk)
            sums.clear(dv)
            places.key_pipe.await_filled(cast(number, u32))
            sweep(dk, dv, fields, turn, warp, *arguments)
            syncwarp()
            places.key_pipe.release(cast(number, u32))

            if call.splits == 1:
                own = [work.first_key + warp * WARP_ROWS, work.kv_head, work.sequence]
                send_rows(dv_map, places.outbox(warp), dv, *own)
                sums.scale(dk, call.scale)
                send_rows(dk_map, places.outbox(warp), dk, *own)
            else:
                source, key_tile = work.sequence * call.kv_heads + work.kv_head, work.first_key // layout.tiles.keys
                partials = layout.partials(call, source, key_tile, work.split) + warp * sums.rows * sums.columns
                store_fragments(partials, dk)
                store_fragments(partials + layout.dk.sums.floats, dv)
            number += 1
            turn += cast(work.steps, u32)
        await_stores()

    return consume
