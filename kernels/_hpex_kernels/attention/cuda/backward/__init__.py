"""The flash backward pass. With weights P, dS = P * (dO V^T - delta), where a row's delta is dO . O, and then

dV = P^T dO        dK = scale * dS^T Q        dQ = scale * dS K

prepare         notes each query's statistics and delta
key sweep       a block keeps a tile of keys with their dK and dV, and adds its share of dQ atomically
query sweep     instead of those additions, in deterministic mode: a block keeps a tile of queries with their dQ
finish          rounds the sums of dQ, and those of dK and dV if several blocks shared a tile of keys
sinks           sums their gradients
mend            with spans: works out again any row that holds a NaN
"""

from _hpex_kernels.attention.cuda import mend
from _hpex_kernels.attention.cuda.backward.finish import finish_keys, finish_queries
from _hpex_kernels.attention.cuda.backward.key_sweep import key_sweep
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.backward.prepare import prepare
from _hpex_kernels.attention.cuda.backward.query_sweep import query_sweep
from _hpex_kernels.attention.cuda.backward.sinks import sink_gradients
from _hpex_kernels.attention.cuda.backward.step import Step
from _hpex_kernels.attention.cuda.hopper import backward as hopper
from _hpex_kernels.attention.cuda_backward_schedule import BackwardTiles
from _hpex_kernels.attention.hopper_schedule import HopperSweep
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target


def build(problem: Problem, tiles: BackwardTiles | HopperSweep, target: Target):
    layout = Layout(problem, tiles.tiles if isinstance(tiles, HopperSweep) else tiles, target)
    sinks = [sink_gradients(layout)] if problem.sinks else []
    return [*_stages(layout, tiles), *sinks, *mend.backward_stages(problem)]


def _stages(layout: Layout, tiles: BackwardTiles | HopperSweep):
    if isinstance(tiles, HopperSweep):
        return [prepare(layout), hopper.key_sweep(layout, tiles), finish_queries(layout), finish_keys(layout)]
    step = Step(layout)
    last_of_dq = query_sweep(step) if layout.problem.deterministic else finish_queries(layout)
    return [prepare(layout), key_sweep(step), last_of_dq, finish_keys(layout)]
