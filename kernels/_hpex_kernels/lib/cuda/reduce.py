"""Reductions across threads. They combine in a fixed order, so results repeat bit for bit."""

from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32, meta, shared_tensor, u32
from hidet.lang.cuda import shfl_xor_sync, syncthreads, threadIdx

from _hpex_kernels.lib.script import script

WARP = 32
WHOLE_WARP = u32(0xFFFFFFFF)

Combine = Callable[[Expr, Expr], Expr]


def add(a: Expr, b: Expr) -> Expr:
    return a + b


def reduce_lanes(combine: Combine, lanes: int) -> Function:
    """A function that combines a value over each group of `lanes` neighbours in a warp, for all of them."""
    distances = [lanes >> level for level in range(1, lanes.bit_length())]

    @script
    def reduce(value: f32) -> f32:
        for distance in meta.each(distances):
            value = combine(value, shfl_xor_sync(WHOLE_WARP, value, distance))
        return value

    return reduce


def reduce_threads(combine: Combine, threads: int, groups: int) -> Function:
    """The same over each of a block's `groups` of `threads` threads. The whole block must call it."""
    if threads <= WARP:
        return reduce_lanes(combine, threads)
    warps = threads // WARP
    within_warp, across_warps = reduce_lanes(combine, WARP), reduce_lanes(combine, warps)

    @script
    def reduce(value: f32) -> f32:
        of_warp = shared_tensor(f32, [groups * warps])
        value = within_warp(value)
        if threadIdx.x % WARP == 0:
            of_warp[threadIdx.x // WARP] = value
        syncthreads()
        value = of_warp[threadIdx.x // threads * warps + threadIdx.x % warps]
        syncthreads()  # the next call overwrites `of_warp`
        return across_warps(value)

    return reduce
