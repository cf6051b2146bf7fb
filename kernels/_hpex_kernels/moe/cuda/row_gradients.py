"""The backward pass's stages between its products: through each pair's gate, and the sums for the biases."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, repeat, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS, Elements
from _hpex_kernels.lib.cuda.reduce import add, reduce_threads
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.moe.cuda.projections import Projections, lanes_for, scalar_gate
from _hpex_kernels.moe.cuda.routing import NO_SLOT, part_of_routes
from _hpex_kernels.moe.optional import is_given
from _hpex_kernels.moe.problem import Problem

_PAIR_THREADS = 128
_BIAS_THREADS = 32  # few, as there is a thread for only each 16 bytes of a bias


class _Rows:
    """A block's steps for one pair. Each product comes as a thread's share of it."""

    def __init__(self, problem: Problem):
        lanes, gate, layout = lanes_for(problem), scalar_gate(problem), Projections(problem)
        items = Elements(problem.dtype, lanes)
        pointer, unit = items.pointer, WORDS[4] if problem.aligned else items.item

        def pieces(width: Expr):
            turns = ceil_div(cast(width, i32), _PAIR_THREADS * lanes)
            return (repeat(turns, attrs="u1") * spatial(_PAIR_THREADS)).on(threadIdx.x)

        @script
        def through_gate(
            gated: pointer, d_row: pointer, passes: bool, row: pointer, share: f32, inner: i64, alpha: f32, limit: f32
        ) -> f32:
            """If the gradient `passes`, `gated` holds it on entry, and the result is its product with the values."""
            both, values, slopes = (
                register_tensor(f32, [2 * lanes]),
                register_tensor(f32, [lanes]),
                register_tensor(f32, [2]),
            )
            total = 0.0
            for piece in pieces(inner):
                column = piece * lanes
                if column < inner:
                    layout.load(both, row, column, inner)
                    for i in unrolled(lanes):
                        values[i] = 0.0
                    if passes:
                        items.load(values, gated + column)
                    for i in unrolled(lanes):
                        value = gate.with_slopes(slopes, both[layout.gate_at(i)], both[layout.up_at(i)], alpha, limit)
                        total += values[i] * value
                        both[layout.gate_at(i)] = slopes[0] * (values[i] * share)
                        both[layout.up_at(i)] = slopes[1] * (values[i] * share)
                        values[i] = value * share
                    if passes:
                        layout.store(both, d_row, column, inner)
                    items.store(gated + column, values)
            return total

        @script
        def product(a: pointer, b: pointer, width: i64) -> f32:
            factors, total = register_tensor(f32, [2, lanes]), 0.0
            for piece in pieces(width):
                if piece * lanes < width:
                    items.load(~factors[0, 0], a + piece * lanes)
                    items.load(~factors[1, 0], b + piece * lanes)
                    for i in unrolled(lanes):
                        total += factors[0, i] * factors[1, i]
            return total

        @script
        def copy(target: pointer, source: pointer, width: i64):
            for piece in pieces(width):
                if piece * lanes < width:
                    cast(target, ~unit)[piece] = cast(source, ~unit)[piece]

        self.through_gate, self.product, self.copy = through_gate, product, copy


def gate_stage(problem: Problem, tile_rows: int) -> Function:
    steps, pointer, weights = _Rows(problem), Elements(problem.dtype, 1).pointer, Elements(problem.router, 1)
    add_threads = reduce_threads(add, _PAIR_THREADS, groups=1)

    @script
    def back_through_gate(
        grad: pointer,
        x: pointer,
        ids: ~i64,
        router_weights: weights.pointer,
        projections: pointer,
        down_bias: pointer,
        d_router: weights.pointer,
        d_projections: pointer,
        gated: pointer,
        sorted_x: pointer,
        sorted_grad: pointer,
        routes: ~i32,
        tokens: i64,
        top_k: i64,
        experts: i64,
        first_expert: i64,
        hidden: i64,
        inner: i64,
        grad_stride: i64,
        x_stride: i64,
        alpha: f32,
        limit: f32,
    ):
        attrs.cuda.grid_dim = tokens * top_k
        attrs.cuda.block_dim = _PAIR_THREADS
        slots, pair = part_of_routes("slots", tile_rows, routes, tokens * top_k, experts), blockIdx.x
        slot, token, share, total = slots[pair], pair // cast(top_k, i32), 0.0, 0.0
        if slot != NO_SLOT:
            weights.load(~share, router_weights + pair)
            written = [gated + slot * inner, d_projections + slot * (2 * inner), is_given(d_projections)]
            total = steps.through_gate(*written, projections + pair * (2 * inner), share, inner, alpha, limit)
            if is_given(down_bias) and is_given(d_router):
                bias = down_bias + (ids[pair] - first_expert) * hidden
                total += steps.product(grad + token * grad_stride, bias, hidden)
            if is_given(sorted_x):
                steps.copy(sorted_x + slot * hidden, x + token * x_stride, hidden)
            if is_given(sorted_grad):
                steps.copy(sorted_grad + slot * hidden, grad + token * grad_stride, hidden)
        total = add_threads(total)
        if is_given(d_router) and threadIdx.x == 0:
            weights.store(d_router + pair, ~total)

    return back_through_gate


def bias_stage(problem: Problem, tile_rows: int) -> Function:
    """An expert's columns are those of the gating bias, and then the down bias's."""
    lanes = lanes_for(problem)
    items, weights = Elements(problem.dtype, lanes), Elements(problem.router, 1)

    @script
    def add_scaled(sums: ~f32, source: items.pointer, share: f32):
        values = register_tensor(f32, [lanes])
        items.load(values, source)
        for i in unrolled(lanes):
            sums[i] += values[i] * share

    @script
    def sum_for_biases(
        grad: items.pointer,
        router_weights: weights.pointer,
        d_gating_bias: items.pointer,
        d_down_bias: items.pointer,
        d_projections: items.pointer,
        ends: ~i32,
        routes: ~i32,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
        inner: i64,
        grad_stride: i64,
        wants_biases: i64,
    ):
        attrs.cuda.grid_dim = wants_biases * experts * ceil_div(2 * inner + hidden, _BIAS_THREADS * lanes)
        attrs.cuda.block_dim = _BIAS_THREADS
        sources = part_of_routes("sources", tile_rows, routes, tokens * top_k, experts)
        order = part_of_routes("order", tile_rows, routes, tokens * top_k, experts)
        across, sums = cast(ceil_div(2 * inner + hidden, _BIAS_THREADS * lanes), i32), register_tensor(f32, [lanes])
        expert, column = blockIdx.x // across, cast(blockIdx.x % across * _BIAS_THREADS + threadIdx.x, i64) * lanes
        start, beyond = ends[expert - 1] if expert > 0 else 0, column - 2 * inner
        for i in unrolled(lanes):
            sums[i] = 0.0
        if beyond < 0 and is_given(d_gating_bias):
            for i in repeat(ends[expert] - start, attrs="u8").on(0):
                add_scaled(sums, d_projections + (start + i) * (2 * inner) + column, 1.0)
            items.store(d_gating_bias + expert * (2 * inner) + column, sums)
        if beyond >= 0 and beyond < hidden and is_given(d_down_bias):
            for i in repeat(ends[expert] - start, attrs="u8").on(0):
                share = 0.0
                weights.load(~share, router_weights + order[start + i])
                add_scaled(sums, grad + sources[start + i] * grad_stride + beyond, share)
            items.store(d_down_bias + expert * hidden + beyond, sums)

    return sum_for_biases
