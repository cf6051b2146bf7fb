"""Going through the items of a jagged tensor in equal tiles, whatever its segments' lengths.

A warp has a run of positions. Its lanes together find the segments at the two ends, and then each lane searches only
between them: not at all within a long segment, and in a few cached steps among short ones.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i32, i64, u64
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS
from _hpex_kernels.lib.cuda.reduce import WARP, lowest_bit, vote
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.sparse.maths import segment_finder
from _hpex_kernels.sparse.schedule import CHUNK, CudaSchedule


class Walk:
    """`find(segments, offsets, count, size)` gives a thread the segment of each of its positions. The whole warp calls
    it. Whatever the offsets hold, each answer is below `count`, or 0 if there are no segments."""

    def __init__(self, offset: DataType, schedule: CudaSchedule):
        self._tile, self.shape = schedule.tile, [schedule.chunks, CHUNK]
        segment_at, lane, run = segment_finder(offset), threadIdx.x % WARP, schedule.chunks * WARP * CHUNK
        self._warp_start = blockIdx.x * schedule.tile + threadIdx.x // WARP * run

        @script
        def search_together(offsets: ~offset, count: i32, position: i32) -> i32:
            low, high = 0, count
            while high - low > 1:
                step = ceil_div(high - low, WARP)
                probe = low + (lane + 1) * step
                low += lowest_bit(vote(probe >= high or offsets[probe] > position)) * step
                high = smaller(low + step, high)
            return low

        @script
        def find(segments: i32[schedule.chunks, CHUNK], offsets: ~offset, count: i64, size: i64):
            segment = search_together(offsets, cast(count, i32), self._warp_start)
            last = search_together(offsets, cast(count, i32), smaller(self._warp_start + run, cast(size, i32)) - 1)
            for chunk, i in unrolled(schedule.chunks, CHUNK):
                if segment < last and offsets[segment + 1] <= self.position(chunk) + i:
                    segment = segment_at(offsets, segment + 1, last, self.position(chunk) + i)
                segments[chunk, i] = segment

        self.find = find

    def blocks(self, size: Expr) -> Expr:
        return ceil_div(size, self._tile)

    def position(self, chunk: Expr) -> Expr:
        """Of the first item of one of this thread's chunks."""
        return self._warp_start + (chunk * WARP + threadIdx.x % WARP) * CHUNK


def chunk_mover(item: DataType) -> Function:
    """Moves up to a chunk between registers and `memory`, which is the target or the source."""
    words = min(CHUNK * item.nbytes // 4, 4)
    unit, units = WORDS[words], CHUNK * item.nbytes // (4 * words)

    @script
    def move_chunk(target: ~item, source: ~item, memory: ~item, count: i64):
        if count >= CHUNK and cast(memory, u64) % (4 * words) == 0:
            for i in unrolled(units):
                cast(target, ~unit)[i] = cast(source, ~unit)[i]
        else:
            for i in unrolled(CHUNK):
                if i < count:
                    target[i] = source[i]

    return move_chunk
