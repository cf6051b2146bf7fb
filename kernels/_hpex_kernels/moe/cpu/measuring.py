"""Each expert's largest gated value. A worker keeps its own maximum for each expert, and the last step joins them."""

import math

from hidet.lang import cast, f32, i64, register_tensor, void_p

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.lib.table import Table
from _hpex_kernels.moe.cpu.experts import Gating, vector_gate
from _hpex_kernels.moe.cpu_schedule import CpuSchedule
from _hpex_kernels.moe.problem import Problem


@script
def _raise_peak(peak: ~f32, value: f32):
    """A NaN, once there, stays."""
    if peak[0] < value or value != value:
        peak[0] = value


def peaks(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, steps, gate = target.lanes, Gating(problem, schedule, target), vector_gate(problem)
    product, pointer = steps.product, steps.elements.pointer

    @script
    def moe_peaks(
        table: Table(problem.table_words),
        x: pointer,
        ids: ~i64,
        router_weights: void_p,
        y: ~f32,
        routes: void_p,
        gated: void_p,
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
        height = product.task_rows(tokens, 1)
        down = ceil_div(tokens, height)
        width = product.task_columns(height, inner, ceil_div(workers, experts * down))
        across = ceil_div(inner, width)
        for worker in parallel(workers):
            sums, own, task = register_tensor(vec, [product.size]), products + worker * experts, cast(worker, i64)
            for e in range(experts):
                own[e] = -math.inf
            while task < experts * down * across:
                expert, top, first = task // (down * across), task % down * height, task // down % across * width
                rows, columns = smaller(tokens - top, cast(height, i64)), smaller(inner - first, cast(width, i64))
                more, pitch = register_tensor(vec, [product.size]), width // lanes
                matrices = [table[expert], table[experts + expert], gate_stride, up_offset]
                unpicked = [x + top * x_stride, x_stride, NO_PICKS]
                steps.project(sums, more, pitch, *unpicked, *matrices, first, rows, columns, hidden)
                for i in range(rows):
                    for j in range(ceil_div(columns, lanes)):
                        sums[i * pitch + j] = gate.value(sums[i * pitch + j], more[i * pitch + j], 0.0, 0.0)
                    for j in range(columns):
                        _raise_peak(own + expert, cast(sums, ~f32)[i * width + j])
                task += workers
        for e in range(experts):
            y[e] = -math.inf
            for worker in range(workers):
                _raise_peak(y + e, products[worker * experts + e])

    return [moe_peaks]
