"""The mixture on CUDA. The host does not know how the pairs fall, so each product's grid allows for the worst."""

from hidet.lang import attrs, cast, f32, i32, i64, u8

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.table import Table
from _hpex_kernels.moe.cuda import hopper
from _hpex_kernels.moe.cuda.combine import combiner
from _hpex_kernels.moe.cuda.gradients import backward
from _hpex_kernels.moe.cuda.matrix_gradients import matrix_gradient
from _hpex_kernels.moe.cuda.measure import peaks
from _hpex_kernels.moe.cuda.products import down_stage, gating_stage
from _hpex_kernels.moe.cuda.routing import Router
from _hpex_kernels.moe.cuda_schedule import CudaSchedule, routing_blocks
from _hpex_kernels.moe.hopper_schedule import HopperSchedule
from _hpex_kernels.moe.problem import Problem

__all__ = ["backward", "matrix_gradient", "mixture", "peaks"]


def mixture(problem: Problem, schedule: CudaSchedule | HopperSchedule, target: Target):
    router = Router(problem, schedule.rows)

    @script
    def route(
        table: Table(problem.table_words),
        x: ~u8,
        ids: ~i64,
        router_weights: ~u8,
        gating_bias: ~u8,
        down_bias: ~u8,
        y: ~u8,
        projections: ~u8,
        routes: ~i32,
        gated: ~u8,
        products: ~u8,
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
        attrs.cuda.grid_dim = routing_blocks(problem, tokens * top_k)
        attrs.cuda.block_dim = router.threads
        router.count(routes, ids, tokens * top_k, experts, first_expert)
        if problem.few_rows:  # one block has counted them all, so it need not wait for a second launch
            router.place(routes, ids, tokens * top_k, experts, first_expert, cast(top_k, i32), routes)

    @script
    def place_pairs(ids: ~i64, routes: ~i32, tokens: i64, top_k: i64, experts: i64, first_expert: i64):
        attrs.cuda.grid_dim = routing_blocks(problem, tokens * top_k)
        attrs.cuda.block_dim = router.threads
        router.place(routes, ids, tokens * top_k, experts, first_expert, cast(top_k, i32), routes)

    routing = [route] if problem.few_rows else [route, place_pairs]
    if isinstance(schedule, HopperSchedule):
        products = [stage(problem, schedule) for stage in (hopper.gating_stage, hopper.down_stage)]
    else:
        products = [stage(problem, schedule, target) for stage in (gating_stage, down_stage)]
    return [*routing, *products, combiner(problem, schedule.rows)]
