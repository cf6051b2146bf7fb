"""The backward pass, but for the matrices. A stage that no wanted gradient needs has an empty grid."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, grid, i32, i64, register_tensor, u8
from hidet.lang.cuda import blockIdx, syncthreads

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.table import Table
from _hpex_kernels.lib.tiling import Tiling
from _hpex_kernels.moe.cuda import combine
from _hpex_kernels.moe.cuda.products import Product, most_blocks
from _hpex_kernels.moe.cuda.routing import Router, part_of_routes, tile_finder
from _hpex_kernels.moe.cuda.row_gradients import bias_stage, gate_stage
from _hpex_kernels.moe.cuda_schedule import CudaSchedule, routing_blocks
from _hpex_kernels.moe.problem import Problem


def _routing_stages(problem: Problem, tile_rows: int) -> list[Function]:
    router = Router(problem, tile_rows, for_gradients=True)

    @script
    def count_pairs(
        table: Table(problem.table_words),
        grad: ~u8,
        x: ~u8,
        ids: ~i64,
        router_weights: ~u8,
        projections: ~u8,
        down_bias: ~u8,
        dx: ~u8,
        d_router: ~u8,
        d_gating_bias: ~u8,
        d_down_bias: ~u8,
        d_projections: ~u8,
        gated: ~u8,
        sorted_x: ~u8,
        sorted_grad: ~u8,
        ends: ~i32,
        routes: ~i32,
        products: ~u8,
        tokens: i64,
        top_k: i64,
        experts: i64,
        first_expert: i64,
        hidden: i64,
        inner: i64,
        grad_stride: i64,
        x_stride: i64,
        gate_stride: i64,
        down_stride: i64,
        parts: i64,
        wants_dx: i64,
        wants_biases: i64,
        wants_projections: i64,
        alpha: f32,
        limit: f32,
    ):
        attrs.cuda.grid_dim = routing_blocks(problem, tokens * top_k)
        attrs.cuda.block_dim = router.threads
        router.count(routes, ids, tokens * top_k, experts, first_expert)

    @script
    def place_in_order(ids: ~i64, ends: ~i32, routes: ~i32, tokens: i64, top_k: i64, experts: i64, first_expert: i64):
        attrs.cuda.grid_dim = routing_blocks(problem, tokens * top_k)
        attrs.cuda.block_dim = router.threads
        router.place(routes, ids, tokens * top_k, experts, first_expert, cast(top_k, i32), ends)

    return [count_pairs, place_in_order]


def _down_stage(transposed: Problem, tiling: Tiling, target: Target) -> Function:
    product, find_tile = Product(transposed, tiling, target, gathers=True), tile_finder(tiling.rows, tiling.columns)
    lanes, pointer = product.lanes, product.values.pointer

    @script
    def back_through_down(
        table: Table(transposed.table_words),
        grad: pointer,
        gated: pointer,
        routes: ~i32,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
        inner: i64,
        grad_stride: i64,
        down_stride: i64,
        wants_projections: i64,
    ):
        attrs.cuda.grid_dim = wants_projections * most_blocks(tiling, tokens * top_k, experts, inner)
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        tile, values = register_tensor(i32, [4]), register_tensor(f32, [lanes])
        find_tile(tile, routes, blockIdx.x, inner)
        expert, top, rows, left = tile[0], tile[1], tile[2], tile[3]
        if rows > 0:
            sources = part_of_routes("sources", tiling.rows, routes, tokens * top_k, experts) + top
            down = product.columns_from(left, table[2 * cast(experts, i32) + expert], down_stride)
            columns = cast(inner, i32) - left
            product.loop.run(grad, grad_stride, rows, sources, down, down, down_stride, columns, cast(hidden, i32))
            for row, piece in product.loop.pieces(lanes):
                if row < tiling.rows and row < rows and piece * lanes < columns:
                    product.read_sums(values, 0, row, piece * lanes)
                    product.values.store(gated + (top + row) * inner + (left + piece * lanes), values)

    return back_through_down


def _up_stage(transposed: Problem, tiling: Tiling, target: Target) -> Function:
    """With two parts, each thread adds the second product to what it stored of the first."""
    product, find_tile = Product(transposed, tiling, target), tile_finder(tiling.rows, tiling.columns)
    lanes, pointer = product.lanes, product.values.pointer

    @script
    def back_through_up(
        table: Table(transposed.table_words),
        d_projections: pointer,
        routes: ~i32,
        products: pointer,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
        inner: i64,
        gate_stride: i64,
        parts: i64,
        wants_dx: i64,
    ):
        attrs.cuda.grid_dim = wants_dx * most_blocks(tiling, tokens * top_k, experts, hidden)
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        tile, values = register_tensor(i32, [4]), register_tensor(f32, [lanes])
        find_tile(tile, routes, blockIdx.x, hidden)
        expert, top, rows, left = tile[0], tile[1], tile[2], tile[3]
        columns, depth = cast(hidden, i32) - left, cast(inner if parts == 2 else 2 * inner, i32)
        for part in grid(cast(parts, i32) if rows > 0 else 0, attrs="u1"):
            matrix = product.columns_from(left, table[part * cast(experts, i32) + expert], gate_stride)
            incoming = d_projections + (2 * cast(top, i64) + part) * inner
            product.loop.run(incoming, 2 * inner, rows, routes, matrix, matrix, gate_stride, columns, depth)
            for row, piece in product.loop.pieces(lanes):
                if row < tiling.rows and row < rows and piece * lanes < columns:
                    place = products + (top + row) * hidden + (left + piece * lanes)
                    product.read_sums(values, 0, row, piece * lanes)
                    if part > 0:
                        product.add_row(values, place)
                    product.values.store(place, values)
            syncthreads()

    return back_through_up


def _token_stage(problem: Problem, tile_rows: int) -> Function:
    pointer, weights = Elements(problem.dtype, 1).pointer, Elements(problem.router, 1)
    sum_tokens = combine.token_summer(problem, weighted=False)

    @script
    def sum_for_tokens(
        router_weights: weights.pointer,
        dx: pointer,
        routes: ~i32,
        products: pointer,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
        wants_dx: i64,
    ):
        attrs.cuda.grid_dim = wants_dx * combine.combining_blocks(problem, tokens, hidden)
        attrs.cuda.block_dim = combine.THREADS
        slots = part_of_routes("slots", tile_rows, routes, tokens * top_k, experts)
        sum_tokens(dx, products, slots, router_weights, top_k, hidden)

    return sum_for_tokens


def backward(problem: Problem, schedule: CudaSchedule, target: Target):
    transposed, tiling = problem._replace(permuted=not problem.permuted), schedule.down
    return [
        *_routing_stages(problem, tiling.rows),
        _down_stage(transposed, tiling, target),
        gate_stage(problem, tiling.rows),
        bias_stage(problem, tiling.rows),
        _up_stage(transposed, tiling, target),
        _token_stage(problem, tiling.rows),
    ]
