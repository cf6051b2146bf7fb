"""Each expert's largest gated value over every token: one for each tile, and then the largest of those."""

import math

from hidet.ir.expr import Expr, if_then_else, logical_or
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, repeat, spatial, u8
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.reduce import reduce_threads
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.table import Table
from _hpex_kernels.moe.cuda.products import Gating
from _hpex_kernels.moe.cuda_schedule import CudaSchedule
from _hpex_kernels.moe.problem import Problem


def _larger_or_nan(a: Expr, b: Expr) -> Expr:
    return if_then_else(logical_or(a < b, b != b), b, a)


def peaks(problem: Problem, schedule: CudaSchedule, target: Target):
    tiling, product = schedule.gating, Gating(problem, schedule, target, gathers=False)
    lanes, threads, reduce = product.lanes, tiling.threads, reduce_threads(_larger_or_nan, tiling.threads, groups=1)

    @script
    def peak_of_tile(
        table: Table(problem.table_words),
        x: product.values.pointer,
        ids: ~i64,
        router_weights: ~u8,
        y: ~f32,
        routes: ~i32,
        gated: ~u8,
        products: ~f32,
        tokens: i64,
        top_k: i64,
        experts: i64,
        first_expert: i64,
        hidden: i64,
        inner: i64,
        x_stride: i64,
        gate_stride: i64,
        up_stride: i64,
        down_stride: i64,
        up_offset: i64,
        workers: i64,
    ):
        attrs.cuda.grid_dim = experts * schedule.tiles_of_all_tokens(tokens, inner)
        attrs.cuda.block_dim = threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes(2)
        height, width = cast(tokens, i32), cast(inner, i32)
        tiles = spatial(cast(experts, i32), ceil_div(width, tiling.columns), ceil_div(height, tiling.rows))
        both, values, peak = register_tensor(f32, [2 * lanes]), register_tensor(f32, [lanes]), -math.inf
        for expert, across, down in tiles.on(blockIdx.x):
            top, left = down * tiling.rows, across * tiling.columns
            gate, up, rows = table[expert], table[cast(experts, i32) + expert], x + top * x_stride
            product.multiply(
                rows, x_stride, height - top, routes, gate, up, gate_stride, up_offset, left, inner, hidden
            )
            for row, piece in product.loop.pieces(lanes):
                if row < tiling.rows and top + row < height and left + piece * lanes < width:
                    product.read(both, row, piece * lanes)
                    product.gate(values, both, 0.0, 0.0)
                    for i in unrolled(lanes):
                        peak = _larger_or_nan(peak, values[i])
        peak = reduce(peak)
        if threadIdx.x == 0:
            products[blockIdx.x] = peak

    @script
    def peak_of_expert(y: ~f32, products: ~f32, tokens: i64, experts: i64, inner: i64):
        attrs.cuda.grid_dim = experts
        attrs.cuda.block_dim = threads
        tiles, peak = cast(schedule.tiles_of_all_tokens(tokens, inner), i32), -math.inf
        for tile in (repeat(ceil_div(tiles, threads), attrs="u4") * spatial(threads)).on(threadIdx.x):
            if tile < tiles:
                peak = _larger_or_nan(peak, products[blockIdx.x * tiles + tile])
        peak = reduce(peak)
        if threadIdx.x == 0:
            y[blockIdx.x] = peak

    return [peak_of_tile, peak_of_expert]
