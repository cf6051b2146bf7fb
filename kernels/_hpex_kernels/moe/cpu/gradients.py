"""The backward pass, but for the matrices: back through the down projection, the gate, and the first projections."""

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.vector import add, first_lane, reduce_lanes, splat, vec
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.lib.table import Table
from _hpex_kernels.moe.cpu.combine import SUMMED, token_summer
from _hpex_kernels.moe.cpu.experts import Experts, block_storer, vector_gate
from _hpex_kernels.moe.cpu.projections import Projections
from _hpex_kernels.moe.cpu.routing import COUNT, EXPERT, FIRST_SLOT, NO_SLOT, part_of_routes, router
from _hpex_kernels.moe.cpu_schedule import STRIP_FIELDS, CpuSchedule
from _hpex_kernels.moe.optional import is_given
from _hpex_kernels.moe.problem import Problem


class _Rows:
    """The steps of one pair. Each product comes as a vector, whose lanes are still to be added."""

    def __init__(self, problem: Problem, lanes: int):
        items, gate, both = Elements(problem.dtype, lanes), vector_gate(problem), Projections(problem, lanes)
        pointer = items.pointer

        @script
        def through_gate(
            gated: pointer, d_row: pointer, passes: bool, row: pointer, share: f32, inner: i64, alpha: f32, limit: f32
        ) -> vec:
            """If the gradient `passes`, `gated` holds it on entry, and the result is its product with the values."""
            two, slopes, total = register_tensor(vec, [2]), register_tensor(vec, [2]), splat(0.0)
            for column, count in chunks(inner, lanes):
                both.load(two, row, column, count, inner)
                values = gate.with_slopes(slopes, two[0], two[1], alpha, limit)
                if passes:
                    incoming = items.load(gated + column, count)
                    total += incoming * values
                    slopes[0], slopes[1] = slopes[0] * (incoming * share), slopes[1] * (incoming * share)
                    both.store(slopes, d_row, column, count, inner)
                items.store(gated + column, values * share, count)
            return total

        @script
        def product(a: pointer, b: pointer, width: i64) -> vec:
            total = splat(0.0)
            for column, count in chunks(width, lanes):
                total += items.load(a + column, count) * items.load(b + column, count)
            return total

        @script
        def copy(target: pointer, source: pointer, width: i64):
            for column, count in chunks(width, lanes):
                items.store(target + column, items.load(source + column, count), count)

        self.through_gate, self.product, self.copy = through_gate, product, copy


def _slot_summer(problem: Problem, lanes: int, of_tokens: bool) -> Function:
    """Adds up an expert's rows: each slot's own, or `of_tokens`, its token's times its router weight."""
    items, weights = Elements(problem.dtype, lanes), Elements(problem.router, lanes)

    @script
    def sum_slots(
        total: items.pointer,
        rows: items.pointer,
        stride: i64,
        width: i64,
        start: i32,
        end: i32,
        sources: ~i32,
        order: ~i32,
        shares: weights.pointer,
    ):
        sums = register_tensor(vec, [SUMMED // lanes])
        for first, columns in chunks(width, SUMMED):
            for j in range(ceil_div(columns, lanes)):
                sums[j] = splat(0.0)
            for i in range(end - start):
                row = rows + (sources[start + i] if of_tokens else start + i) * stride + first
                share = first_lane(weights.load(shares + order[start + i], 1)) if of_tokens else 1.0
                for column, count in chunks(columns, lanes):
                    sums[column // lanes] += items.load(row + column, count) * share
            for column, count in chunks(columns, lanes):
                items.store(total + first + column, sums[column // lanes], count)

    return sum_slots


def backward(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, steps = target.lanes, Experts(problem.dtype, not problem.permuted, schedule, target)
    product, pointer, route = steps.product, steps.elements.pointer, router(steps.product)
    weights, row_steps, add_lanes = Elements(problem.router, lanes), _Rows(problem, lanes), reduce_lanes(add, lanes)
    store_gated, store_products = block_storer(problem.dtype, lanes), block_storer("float32", lanes)
    sum_own, sum_weighted = (_slot_summer(problem, lanes, of_tokens) for of_tokens in (False, True))
    sum_token = token_summer(problem, lanes, weighted=False)

    @script
    def moe_backward(
        table: Table(problem.table_words),
        grad: pointer,
        x: pointer,
        ids: ~i64,
        router_weights: weights.pointer,
        projections: pointer,
        down_bias: pointer,
        dx: pointer,
        d_router: weights.pointer,
        d_gating_bias: pointer,
        d_down_bias: pointer,
        d_projections: pointer,
        gated: pointer,
        sorted_x: pointer,
        sorted_grad: pointer,
        ends: ~i32,
        routes: ~i32,
        products: ~f32,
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
        alpha: f32,
        limit: f32,
        workers: i64,
    ):
        pairs, passes = cast(tokens * top_k, i32), is_given(d_projections)
        sources, order = part_of_routes("sources", routes, pairs), part_of_routes("order", routes, pairs)
        slots, strips = routes, part_of_routes("strips", routes, pairs)
        strip_count = route(routes, ends, ids, pairs, top_k, experts, first_expert)

        width = steps.task_columns(strips, strip_count, inner, workers)
        across, pitch = cast(ceil_div(inner, width), i32), width // lanes
        for task in parallel(strip_count * across if passes else 0, uneven=True):
            strip, first = strips + task // across * STRIP_FIELDS, cast(task % across * width, i64)
            expert, slot, rows = strip[EXPERT], strip[FIRST_SLOT], strip[COUNT]
            sums, columns = register_tensor(vec, [product.size]), smaller(inner - first, cast(width, i64))
            down = [steps.matrix(table[2 * experts + expert], down_stride, first), down_stride]
            product.multiply(sums, pitch, grad, grad_stride, sources + slot, *down, rows, columns, hidden)
            store_gated(gated + slot * inner + first, inner, sums, pitch, rows, columns)

        sharers = smaller(workers, tokens)
        for worker in parallel(sharers):
            for pair in share_of(pairs, sharers).on(worker):
                if pair < pairs:
                    slot, token, total = slots[pair], pair // top_k, splat(0.0)
                    if slot != NO_SLOT:
                        share, incoming = first_lane(weights.load(router_weights + pair, 1)), grad + token * grad_stride
                        written = [gated + slot * inner, d_projections + slot * (2 * inner), passes]
                        saved = projections + pair * (2 * inner)
                        total = row_steps.through_gate(*written, saved, share, inner, alpha, limit)
                        if is_given(down_bias) and is_given(d_router):
                            total += row_steps.product(
                                incoming, down_bias + (ids[pair] - first_expert) * hidden, hidden
                            )
                        if is_given(sorted_x):
                            row_steps.copy(sorted_x + slot * hidden, x + token * x_stride, hidden)
                        if is_given(sorted_grad):
                            row_steps.copy(sorted_grad + slot * hidden, incoming, hidden)
                    if is_given(d_router):
                        weights.store(d_router + pair, splat(add_lanes(~total)), 1)

        for expert in parallel(experts if is_given(d_gating_bias) or is_given(d_down_bias) else i64(0), uneven=True):
            own = [ends[expert - 1] if expert > 0 else 0, ends[expert], sources, order, router_weights]
            if is_given(d_gating_bias):
                sum_own(d_gating_bias + expert * (2 * inner), d_projections, 2 * inner, 2 * inner, *own)
            if is_given(d_down_bias):
                sum_weighted(d_down_bias + expert * hidden, grad, grad_stride, hidden, *own)

        if is_given(dx):
            width = steps.task_columns(strips, strip_count, hidden, workers)
            across, pitch = cast(ceil_div(hidden, width), i32), width // lanes
            for task in parallel(strip_count * across, uneven=True):
                strip, first = strips + task // across * STRIP_FIELDS, cast(task % across * width, i64)
                expert, slot, rows = strip[EXPERT], strip[FIRST_SLOT], strip[COUNT]
                sums, more = register_tensor(vec, [product.size]), register_tensor(vec, [product.size])
                top, columns = d_projections + slot * (2 * inner), smaller(hidden - first, cast(width, i64))
                block = [gate_stride, rows, columns, 2 * inner // parts]
                gate = steps.matrix(table[expert], gate_stride, first)
                product.multiply(sums, pitch, top, 2 * inner, NO_PICKS, gate, *block)
                if parts == 2:
                    up = steps.matrix(table[experts + expert], gate_stride, first)
                    product.multiply(more, pitch, top + inner, 2 * inner, NO_PICKS, up, *block)
                    for i in range(rows * pitch):
                        sums[i] += more[i]
                store_products(products + slot * hidden + first, hidden, sums, pitch, rows, columns)

            for worker in parallel(sharers):
                for token in share_of(tokens, sharers).on(worker):
                    if token < tokens:
                        sum_token(dx + token * hidden, products, slots + token * top_k, router_weights, top_k, hidden)

    return [moe_backward]
