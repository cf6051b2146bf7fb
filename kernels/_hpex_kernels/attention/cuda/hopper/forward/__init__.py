"""Attention for many queries on sm_90a. The producer streams keys and values past each consumer's 64 queries."""

from hidet.lang import attrs, f32, i32, i64, u8, u16
from hidet.lang.cuda import syncthreads

from _hpex_kernels.attention.cuda.hopper.forward.consumer import consumer_loop
from _hpex_kernels.attention.cuda.hopper.forward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.forward.producer import cleaner_loop, loader_loop
from _hpex_kernels.attention.cuda.hopper.forward.work import blocks, dealer_loop
from _hpex_kernels.attention.cuda.hopper.maps import heads_map
from _hpex_kernels.attention.cuda.hopper.work_pipe import CLEANER, DEALER, LOADER
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.cuda.hopper.copies import prefetch_map
from _hpex_kernels.lib.cuda.hopper.roles import Roles, proxy_fence, warp_number
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.rows import Strides
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.tiling import CONSUMER_WARPS


def build(problem: Problem, tiles: HopperTiles):
    layout, roles = Layout(problem, tiles), Roles(tiles.consumers)
    deal, load = dealer_loop(problem, tiles, layout.works), loader_loop(problem, tiles, layout)
    clean, consume = cleaner_loop(problem, layout), consumer_loop(problem, tiles, layout)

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
        attrs.cuda.grid_dim = blocks(tiles, [batch, kv_heads, group, queries, keys])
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
            if warp == DEALER:
                deal(spans, *span_strides, out, *out_strides, kept, batch, kv_heads, group, queries, keys)
            elif warp == LOADER:
                load(q_map, k_map, v_map)
            elif problem.spans and warp == CLEANER:
                clean()
        else:
            roles.become_consumer()
            consume(out_map, kept, scale, warp - CONSUMER_WARPS, batch, kv_heads, group, queries, keys)

    return [attention]
