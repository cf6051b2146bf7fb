"""Each token's weighted sum of its experts' outputs, in the order of its pairs. A task is 16 bytes of the result."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.moe.cuda.projections import lanes_for
from _hpex_kernels.moe.cuda.routing import NO_SLOT, part_of_routes
from _hpex_kernels.moe.problem import Problem

THREADS = 128
_PAIRS_AT_ONCE = 4  # so that their loads are in flight together


def combining_blocks(problem: Problem, tokens: Expr, hidden: Expr) -> Expr:
    return tokens * ceil_div(hidden, THREADS * lanes_for(problem))


def token_summer(problem: Problem, weighted: bool) -> Function:
    """The work of a stage of `combining_blocks` and `THREADS`."""
    lanes = lanes_for(problem)
    values, weights = Elements(problem.dtype, lanes), Elements(problem.router, 1)

    @script
    def add_pairs(
        sums: ~f32, slots: ~i32, router_weights: weights.pointer, count: i32, top: values.pointer, pitch: i64
    ):
        outputs, shares = register_tensor(f32, [_PAIRS_AT_ONCE, lanes]), register_tensor(f32, [_PAIRS_AT_ONCE])
        found = register_tensor(i32, [_PAIRS_AT_ONCE])
        for k in unrolled(_PAIRS_AT_ONCE):
            found[k] = slots[k] if k < count else NO_SLOT
        for k in unrolled(_PAIRS_AT_ONCE):
            if found[k] != NO_SLOT:
                if weighted:
                    weights.load(~shares[k], router_weights + k)
                values.load(~outputs[k, 0], top + found[k] * pitch)
        for k, i in unrolled(_PAIRS_AT_ONCE, lanes):
            if found[k] != NO_SLOT:
                sums[i] += shares[k] * outputs[k, i] if weighted else outputs[k, i]

    @script
    def sum_tokens(
        y: values.pointer,
        products: values.pointer,
        slots: ~i32,
        router_weights: weights.pointer,
        top_k: i64,
        hidden: i64,
    ):
        across, sums = cast(ceil_div(hidden, THREADS * lanes), i32), register_tensor(f32, [lanes])
        for in_block in spatial(THREADS).on(threadIdx.x):
            token, column = blockIdx.x // across, (blockIdx.x % across * THREADS + in_block) * lanes
            if column < hidden:
                for i in unrolled(lanes):
                    sums[i] = 0.0
                for turn in range(ceil_div(cast(top_k, i32), _PAIRS_AT_ONCE)):
                    pair, left = token * top_k + turn * _PAIRS_AT_ONCE, cast(top_k, i32) - turn * _PAIRS_AT_ONCE
                    add_pairs(sums, slots + pair, router_weights + pair, left, products + column, hidden)
                values.store(y + token * hidden + column, sums)

    return sum_tokens


def combiner(problem: Problem, tile_rows: int) -> Function:
    values, weights = Elements(problem.dtype, 1), Elements(problem.router, 1)
    sum_tokens = token_summer(problem, weighted=True)

    @script
    def combine(
        router_weights: weights.pointer,
        y: values.pointer,
        routes: ~i32,
        products: values.pointer,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
    ):
        attrs.cuda.grid_dim = combining_blocks(problem, tokens, hidden)
        attrs.cuda.block_dim = THREADS
        slots = part_of_routes("slots", tile_rows, routes, tokens * top_k, experts)
        sum_tokens(y, products, slots, router_weights, top_k, hidden)

    return combine
