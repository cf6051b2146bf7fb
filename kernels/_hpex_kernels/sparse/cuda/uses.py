"""Lists of the picks that use each row: `latest[row]` starts one, and `earlier[pick]` continues it.

A gradient sums along its list, so it needs no atomic additions and is rounded once. Atomic exchanges link the lists
quickly, in any order. With `in_order`, one block links them in the order of the picks, so that sums repeat bit for bit.
"""

from hidet.ir.expr import if_then_else
from hidet.ir.func import Function
from hidet.lang import attrs, cast, i32, i64, shared_tensor
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.atomics import exchange
from _hpex_kernels.lib.script import script
from _hpex_kernels.sparse.maths import INDEX, NO_USE, is_below

THREADS = 256


@script
def forget_uses(latest: ~i32, rows: i64):
    row = blockIdx.x * THREADS + threadIdx.x
    if row < rows:
        latest[row] = NO_USE


def linking_stages(permute_dtype: str) -> list[Function]:
    """They follow a stage that calls `forget_uses`. One of the two has no blocks."""
    pick = INDEX[permute_dtype]

    @script
    def link_at_once(permute: ~pick, latest: ~i32, earlier: ~i32, rows: i64, picks: i64, in_order: i64):
        attrs.cuda.grid_dim = (1 - in_order) * ceil_div(picks, THREADS)
        attrs.cuda.block_dim = THREADS
        use = blockIdx.x * THREADS + threadIdx.x
        if use < picks and is_below(permute[use], rows):
            earlier[use] = exchange(latest + permute[use], use)

    @script
    def link_in_order(permute: ~pick, latest: ~i32, earlier: ~i32, rows: i64, picks: i64, in_order: i64):
        attrs.cuda.grid_dim = in_order
        attrs.cuda.block_dim = THREADS
        picked = shared_tensor(i32, [THREADS])
        for turn in range(cast(ceil_div(picks, THREADS), i32)):
            use, row = turn * THREADS + threadIdx.x, -1
            if use < picks and is_below(permute[use], rows):
                row = cast(permute[use], i32)
            picked[threadIdx.x] = row
            syncthreads()
            before, last = NO_USE, threadIdx.x
            if row >= 0:
                for other in range(THREADS):
                    if picked[other] == row:
                        before, last = if_then_else(other < threadIdx.x, turn * THREADS + other, before), other
                earlier[use] = if_then_else(before == NO_USE, latest[row], before)
            syncthreads()
            if row >= 0 and last == threadIdx.x:
                latest[row] = use

    return [link_at_once, link_in_order]
