"""A prefix sum over a grid, in two launches and with no block waiting for another.

Each block has a run of tiles. The first launch folds each run into one partial. In the second, a block folds the
partials of those before it, and scans its run from there.
"""

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, meta, shared_tensor
from hidet.lang.cuda import blockIdx, shfl_sync, syncthreads, threadIdx

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.reduce import WARP, WHOLE_WARP, Combine
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.sparse.schedule import CHUNK, CudaSchedule


class Scan:
    """`combine` must be associative and commutative, with 0 as its identity. The whole block calls each function."""

    def __init__(self, combine: Combine, schedule: CudaSchedule):
        self.threads = threads = schedule.threads
        warps, lane, warp = threads // WARP, threadIdx.x % WARP, threadIdx.x // WARP

        @script
        def before_thread(value: i32, carry: ~i32) -> i32:
            """What the carry and the earlier threads come to. The carry then takes in the whole block."""
            of_warp = shared_tensor(i32, [warps])
            for distance in meta.each([1, 2, 4, 8, 16]):
                other = shfl_sync(WHOLE_WARP, value, lane - distance)
                if lane >= distance:
                    value = combine(other, value)
            if lane == WARP - 1:
                of_warp[warp] = value
            before = shfl_sync(WHOLE_WARP, value, lane - 1)
            if lane == 0:
                before = 0
            syncthreads()
            for turn in unrolled(warps):
                if turn == warp:
                    before = combine(carry[0], before)
                carry[0] = combine(carry[0], of_warp[turn])
            syncthreads()  # the next call overwrites `of_warp`
            return before

        @script
        def before_items(befores: ~i32, values: ~i32, carry: ~i32):
            """The same for each of a chunk of values in every thread."""
            total = 0
            for i in unrolled(CHUNK):
                befores[i] = total
                total = combine(total, values[i])
            before = before_thread(total, carry)
            for i in unrolled(CHUNK):
                befores[i] = combine(before, befores[i])

        @script
        def publish(partials: ~i32, value: i32):
            total = 0
            before_thread(value, ~total)
            if threadIdx.x == 0:
                partials[blockIdx.x] = total

        @script
        def before_block(partials: ~i32) -> i32:
            mine, total = 0, 0
            for turn in range(ceil_div(blockIdx.x - threadIdx.x, threads)):
                mine = combine(mine, partials[turn * threads + threadIdx.x])
            before_thread(mine, ~total)
            return total

        self.before_items, self.publish, self.before_block = before_items, publish, before_block

    def turns(self, count: Expr, blocks: Expr) -> Expr:
        """How many chunks each thread takes, so that `blocks` blocks cover `count` items."""
        return ceil_div(cast(count, i32), cast(blocks, i32) * self.threads * CHUNK)

    def first_item(self, turn: Expr, turns: Expr) -> Expr:
        return ((blockIdx.x * turns + turn) * self.threads + threadIdx.x) * CHUNK
