"""A task is some columns of a strip. None is large, and each goes to whichever thread is free."""

from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.vector import first_lane, splat, vec
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.lib.table import Table
from _hpex_kernels.moe.cpu.experts import Experts
from _hpex_kernels.moe.cpu.routing import COUNT, EXPERT, FIRST_SLOT, NO_SLOT, router
from _hpex_kernels.moe.cpu_schedule import STRIP_FIELDS, CpuSchedule
from _hpex_kernels.moe.problem import Problem

_TASKS_A_WORKER = 4  # at least, so that experts of different sizes even out
_SUMMED = 1024  # the columns of a token's result that are added up at a time


def _block_storer(elements: Elements, lanes: int):
    @script
    def store_block(target: elements.pointer, stride: i64, sums: ~vec, pitch: i32, rows: i32, columns: i32):
        for i in range(rows):
            for column, count in chunks(columns, lanes):
                elements.store(target + i * stride + column, sums[i * pitch + column // lanes], count)

    return store_block


def _token_summer(problem: Problem, lanes: int):
    """Each token adds its products in the order of its pairs, so the bits do not depend on the threads."""
    outputs, weights, floats = (Elements(dtype, lanes) for dtype in (problem.dtype, problem.router, "float32"))

    @script
    def sum_token(y: outputs.pointer, products: ~f32, slots: ~i32, shares: weights.pointer, top_k: i64, hidden: i64):
        sums = register_tensor(vec, [_SUMMED // lanes])
        for first, width in chunks(hidden, _SUMMED):
            for j in range(ceil_div(width, lanes)):
                sums[j] = splat(0.0)
            for k in range(top_k):
                if slots[k] != NO_SLOT:
                    share, row = first_lane(weights.load(shares + k, 1)), products + slots[k] * hidden + first
                    for column, count in chunks(width, lanes):
                        sums[column // lanes] += floats.load(row + column, count) * share
            for column, count in chunks(width, lanes):
                outputs.store(y + first + column, sums[column // lanes], count)

    return sum_token


def mixture(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, steps = target.lanes, Experts(problem, schedule, target)
    product, pointer, route = steps.product, steps.elements.pointer, router(steps.product)
    store_gated, store_products = _block_storer(steps.elements, lanes), _block_storer(Elements("float32", lanes), lanes)
    sum_token, router_pointer = _token_summer(problem, lanes), Elements(problem.router, lanes).pointer

    @script
    def task_columns(strips: ~i32, count: i32, columns: i64, workers: i64) -> i32:
        longest = 1
        for strip in range(count):
            longest = larger(longest, strips[strip * STRIP_FIELDS + COUNT])
        wanted = ceil_div(_TASKS_A_WORKER * workers, larger(count, i32(1))) if workers > 1 else i64(1)
        return product.task_columns(longest, columns, wanted)

    @script
    def moe(
        table: Table(problem.table_words),
        x: pointer,
        ids: ~i64,
        router_weights: router_pointer,
        y: pointer,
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
        workers: i64,
    ):
        pairs = cast(tokens * top_k, i32)
        slots, slot_tokens, strips = routes, routes + pairs, routes + pairs + pairs
        strip_count = route(slots, slot_tokens, strips, ids, pairs, top_k, experts, first_expert)

        width = task_columns(strips, strip_count, inner, workers)
        across = cast(ceil_div(inner, width), i32)
        for task in parallel(strip_count * across, uneven=True):
            strip, first = strips + task // across * STRIP_FIELDS, cast(task % across * width, i64)
            expert, slot, rows = strip[EXPERT], strip[FIRST_SLOT], strip[COUNT]
            sums, columns = register_tensor(vec, [product.size]), smaller(inner - first, cast(width, i64))
            gate = [steps.matrix(table[expert], gate_stride, first), gate_stride]
            up = [steps.matrix(table[experts + expert], up_stride, first) + up_offset, up_stride]
            steps.gate(sums, width // lanes, x, x_stride, slot_tokens + slot, *gate, *up, rows, columns, hidden)
            store_gated(gated + slot * inner + first, inner, sums, width // lanes, rows, columns)

        width = task_columns(strips, strip_count, hidden, workers)
        across = cast(ceil_div(hidden, width), i32)
        for task in parallel(strip_count * across, uneven=True):
            strip, first = strips + task // across * STRIP_FIELDS, cast(task % across * width, i64)
            expert, slot, rows = strip[EXPERT], strip[FIRST_SLOT], strip[COUNT]
            sums, columns = register_tensor(vec, [product.size]), smaller(hidden - first, cast(width, i64))
            down = [steps.matrix(table[2 * experts + expert], down_stride, first), down_stride]
            product.multiply(sums, width // lanes, gated + slot * inner, inner, NO_PICKS, *down, rows, columns, inner)
            store_products(products + slot * hidden + first, hidden, sums, width // lanes, rows, columns)

        summers = smaller(workers, tokens)
        for worker in parallel(summers):
            for token in share_of(tokens, summers).on(worker):
                if token < tokens:
                    pair = token * top_k
                    sum_token(y + token * hidden, products, slots + pair, router_weights + pair, top_k, hidden)

    return [moe]
