"""A task is some columns of a strip. None is large, and each goes to whichever thread is free."""

from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.lib.table import Table
from _hpex_kernels.moe.cpu.combine import token_summer
from _hpex_kernels.moe.cpu.experts import Gating, block_storer, vector_gate
from _hpex_kernels.moe.cpu.projections import Projections
from _hpex_kernels.moe.cpu.routing import COUNT, EXPERT, FIRST_SLOT, part_of_routes, router
from _hpex_kernels.moe.cpu_schedule import STRIP_FIELDS, CpuSchedule
from _hpex_kernels.moe.optional import is_given
from _hpex_kernels.moe.problem import MOST_EXPERTS, Problem


def _bias_adder(elements: Elements, lanes: int) -> Function:
    @script
    def add_bias(sums: ~vec, pitch: i32, bias: elements.pointer, rows: i32, columns: i32):
        for column, count in chunks(columns, lanes):
            values = elements.load(bias + column, count)
            for i in range(rows):
                sums[i * pitch + column // lanes] += values

    return add_bias


def mixture(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, steps = target.lanes, Gating(problem, schedule, target)
    product, pointer, route = steps.product, steps.elements.pointer, router(steps.product)
    gate, both, add_bias = vector_gate(problem), Projections(problem, lanes), _bias_adder(steps.elements, lanes)
    store_products, sum_token = block_storer("float32", lanes), token_summer(problem, lanes, weighted=True)
    router_pointer = Elements(problem.router, lanes).pointer

    @script
    def moe(
        table: Table(problem.table_words),
        x: pointer,
        ids: ~i64,
        router_weights: router_pointer,
        gating_bias: pointer,
        down_bias: pointer,
        y: pointer,
        projections: pointer,
        routes: ~i32,
        gated: pointer,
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
        alpha: f32,
        limit: f32,
        workers: i64,
    ):
        pairs, ends = cast(tokens * top_k, i32), register_tensor(i32, [MOST_EXPERTS])
        sources, order = part_of_routes("sources", routes, pairs), part_of_routes("order", routes, pairs)
        slots, strips = routes, part_of_routes("strips", routes, pairs)
        strip_count = route(routes, ends, ids, pairs, top_k, experts, first_expert)

        width = steps.task_columns(strips, strip_count, inner, workers)
        across, pitch = cast(ceil_div(inner, width), i32), width // lanes
        for task in parallel(strip_count * across, uneven=True):
            strip, first = strips + task // across * STRIP_FIELDS, cast(task % across * width, i64)
            expert, slot, rows = strip[EXPERT], strip[FIRST_SLOT], strip[COUNT]
            sums, more = register_tensor(vec, [product.size]), register_tensor(vec, [product.size])
            columns = smaller(inner - first, cast(width, i64))
            matrices = [table[expert], table[experts + expert], gate_stride, up_offset]
            steps.project(sums, more, pitch, x, x_stride, sources + slot, *matrices, first, rows, columns, hidden)
            for i in range(rows):
                for column, count in chunks(columns, lanes):
                    two, bias, at = register_tensor(vec, [2]), register_tensor(vec, [2]), first + column
                    steps.pick(two, sums, more, pitch, i, column // lanes)
                    if is_given(gating_bias):
                        both.load(bias, gating_bias + expert * (2 * inner), at, count, inner)
                        two[0], two[1] = two[0] + bias[0], two[1] + bias[1]
                    if is_given(projections):
                        both.store(two, projections + order[slot + i] * (2 * inner), at, count, inner)
                    steps.elements.store(
                        gated + (slot + i) * inner + at, gate.value(two[0], two[1], alpha, limit), count
                    )

        width = steps.task_columns(strips, strip_count, hidden, workers)
        across, pitch = cast(ceil_div(hidden, width), i32), width // lanes
        for task in parallel(strip_count * across, uneven=True):
            strip, first = strips + task // across * STRIP_FIELDS, cast(task % across * width, i64)
            expert, slot, rows = strip[EXPERT], strip[FIRST_SLOT], strip[COUNT]
            sums, columns = register_tensor(vec, [product.size]), smaller(hidden - first, cast(width, i64))
            down = [steps.matrix(table[2 * experts + expert], down_stride, first), down_stride]
            product.multiply(sums, pitch, gated + slot * inner, inner, NO_PICKS, *down, rows, columns, inner)
            if is_given(down_bias):
                add_bias(sums, pitch, down_bias + expert * hidden + first, rows, columns)
            store_products(products + slot * hidden + first, hidden, sums, pitch, rows, columns)

        summers = smaller(workers, tokens)
        for worker in parallel(summers):
            for token in share_of(tokens, summers).on(worker):
                if token < tokens:
                    pair = token * top_k
                    sum_token(y + token * hidden, products, slots + pair, router_weights + pair, top_k, hidden)

    return [moe]
