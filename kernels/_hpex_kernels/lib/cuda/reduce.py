"""Reductions across threads. They combine in a fixed order, so results repeat bit for bit."""

from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import boolean, f32, i32, meta, shared_tensor, u32
from hidet.lang.cuda import shfl_xor_sync, syncthreads, threadIdx

from _hpex_kernels.lib.script import primitive, script

WARP = 32
WHOLE_WARP = u32(0xFFFFFFFF)

vote = primitive("vote", [boolean], u32, "__ballot_sync(0xffffffffu, a)")
"""Bit i is lane i's answer. The whole warp must call it."""
lowest_bit = primitive("lowest_bit", [u32], i32, "__ffs(a) - 1")
count_bits = primitive("count_bits", [u32], i32, "__popc(a)")

Combine = Callable[[Expr, Expr], Expr]


def add(a: Expr, b: Expr) -> Expr:
    return a + b


def reduce_lanes(combine: Combine, lanes: int, kind: DataType = f32) -> Function:
    """A function that combines a value over each group of `lanes` neighbours in a warp, for all of them."""
    distances = [lanes >> level for level in range(1, lanes.bit_length())]

    @script
    def reduce(value: kind) -> kind:
        for distance in meta.each(distances):
            other = shfl_xor_sync(WHOLE_WARP, value, distance)  # `combine` may name an operand twice
            value = combine(value, other)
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
