"""Attention for many queries on sm_90a. The producer streams keys and values past each consumer's 64 queries."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, u8, u16, u32
from hidet.lang.cuda import syncthreads

from _hpex_kernels.attention.cuda.hopper.forward.consumer import consumer_loop
from _hpex_kernels.attention.cuda.hopper.forward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.forward.work import Dealer, SizeTypes, Work
from _hpex_kernels.attention.cuda.hopper.maps import heads_copy, heads_map
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cuda.hopper.copies import prefetch_map
from _hpex_kernels.lib.cuda.hopper.pipe import Pipe
from _hpex_kernels.lib.cuda.hopper.roles import Roles, is_elected, proxy_fence, warp_number
from _hpex_kernels.lib.cuda.shared_tile import THREAD, SharedTile
from _hpex_kernels.lib.rows import Strides
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import CONSUMER_ROWS, CONSUMER_WARPS


def _step_loader(pipe: Pipe, tile: SharedTile) -> Function:
    copy = heads_copy(tile)

    @script
    def load_step(tensor_map: ~u8, first_turn: u32, step: i32, fields: ~i32):
        turn, work = first_turn + cast(step, u32), Work.at(fields)
        pipe.claim(turn, tile.bytes)
        copy.load(pipe.place(turn), tensor_map, pipe.filled(turn), 0, step * tile.rows, work.kv_head, work.sequence)

    return load_step


def _producer_loop(tiles: HopperTiles, layout: Layout, dealer: Dealer) -> Function:
    load_keys, load_values = _step_loader(layout.key_pipe, layout.keys), _step_loader(layout.value_pipe, layout.values)
    pipe, copy = layout.query_pipe, heads_copy(layout.queries)

    @script
    def load_queries(q_map: ~u8, turn: u32, fields: ~i32):
        work = Work.at(fields)
        pipe.claim(turn, tiles.consumers * layout.queries.bytes)
        for consumer in unrolled(tiles.consumers):
            start, row = layout.own_place(turn, consumer), work.first_query + consumer * CONSUMER_ROWS
            copy.load(start, q_map, pipe.filled(turn), 0, row, work.head, work.sequence)

    @script
    def produce(q_map: ~u8, k_map: ~u8, v_map: ~u8, sizes: SizeTypes):
        """Keys run a step ahead of values, as the consumers use them."""
        fields, number, turn = register_tensor(i32, [len(Work._fields)]), 0, u32(0)
        while dealer.find(fields, number, *sizes):
            steps = Work.at(fields).steps
            load_keys(k_map, turn, 0, fields)
            load_queries(q_map, cast(number, u32), fields)
            for step in range(steps):
                if step + 1 < steps:
                    load_keys(k_map, turn, step + 1, fields)
                load_values(v_map, turn, step, fields)
            number += 1
            turn += cast(steps, u32)

    return produce


def build(problem: Problem, tiles: HopperTiles):
    layout, dealer, roles = Layout(problem, tiles), Dealer(problem, tiles), Roles(tiles.consumers)
    produce, consume = _producer_loop(tiles, layout, dealer), consumer_loop(problem, tiles, layout, dealer)

    @script
    def attention(
        q: ~u16,
        k: ~u16,
        v: ~u16,
        mask: ~u8,
        out: ~u16,
        spans: ~i32,
        seed: ~i64,
        kept: ~f32,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        keys: i64,
        q_strides: Strides,
        k_strides: Strides,
        v_strides: Strides,
        mask_strides: Strides,
        out_strides: Strides,
        span_strides: Strides,
        scale: f32,
        threshold: i64,
        boost: f32,
    ):
        attrs.cuda.grid_dim = dealer.blocks([batch, kv_heads, group, queries, keys])
        attrs.cuda.block_dim = roles.threads
        attrs.cuda.min_blocks = 1
        attrs.cuda.dynamic_smem_bytes = tiles.forward_bytes(problem)
        q_map = heads_map(layout.queries, q, q_strides, [batch, kv_heads * group, queries], problem.head)
        k_map = heads_map(layout.keys, k, k_strides, [batch, kv_heads, keys], problem.head)
        v_map = heads_map(layout.values, v, v_strides, [batch, kv_heads, keys], problem.value_head)
        out_map = heads_map(layout.outputs, out, out_strides, [batch, kv_heads * group, queries], problem.value_head)
        if THREAD == 0:
            prefetch_map(q_map)
            prefetch_map(k_map)
            prefetch_map(v_map)
            layout.prepare_pipes()
            proxy_fence()
        syncthreads()

        warp = warp_number()
        if warp < CONSUMER_WARPS:
            roles.become_producer()
            if warp == 0 and is_elected():
                produce(q_map, k_map, v_map, batch, kv_heads, group, queries, keys)
        else:
            roles.become_consumer()
            consume(out_map, kept, scale, warp - CONSUMER_WARPS, batch, kv_heads, group, queries, keys)

    return [attention]
