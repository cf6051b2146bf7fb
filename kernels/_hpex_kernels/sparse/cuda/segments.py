"""Moving whole segments, and the gradient of that. If the prefix sums' totals are wrong, every result is zeros."""

from hidet.ir.expr import Expr, if_then_else, logical_and
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import attrs, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx, gridDim, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import larger, script, unrolled
from _hpex_kernels.sparse.cuda import uses
from _hpex_kernels.sparse.cuda.walk import Walk, chunk_mover
from _hpex_kernels.sparse.maths import INDEX, ITEM, NO_USE
from _hpex_kernels.sparse.schedule import CHUNK, CudaSchedule, Gradient, Segments

_NOWHERE = -1


def _are_sound(totals: Expr, count: Expr, size: Expr) -> Expr:
    return logical_and(totals[0] == count, totals[1] == size)


def _gatherer(item: DataType, walk: Walk) -> Function:
    move_chunk, (chunks, _) = chunk_mover(item), walk.shape

    @script
    def gather(target: ~item, items: ~item, sources: i32[chunks, CHUNK], size: i64):
        """A source can start anywhere, so only the stores are vectors. All the loads are in flight before them."""
        values = register_tensor(item, walk.shape)
        for chunk, i in unrolled(chunks, CHUNK):
            values[chunk, i] = if_then_else(sources[chunk, i] == _NOWHERE, item(0), items[sources[chunk, i]])
        for chunk in unrolled(chunks):
            place = target + walk.position(chunk)
            move_chunk(place, ~values[chunk, 0], place, size - walk.position(chunk))

    return gather


def forward(problem: Segments, schedule: CudaSchedule, target: Target):
    index, weight = ITEM[problem.index_bytes], ITEM[problem.weight_bytes or problem.index_bytes]
    walk = Walk(i32, schedule)
    gather_indices, gather_weights = _gatherer(index, walk), _gatherer(weight, walk)

    @script
    def clear(words: ~i32, count: i64):
        word = i64(0)
        word += blockIdx.x * schedule.threads + threadIdx.x
        while word < count:
            words[word] = 0
            word += gridDim.x * schedule.threads

    @script
    def permute_segments(
        indices: ~index,
        weights: ~weight,
        new_indices: ~index,
        new_weights: ~weight,
        new_lengths: ~i32,
        offsets: ~i32,
        shifts: ~i32,
        totals: ~i32,
        picks: i64,
        count: i64,
        size: i64,
        length_words: i64,
    ):
        attrs.cuda.grid_dim = larger(walk.blocks(size), i64(1))
        attrs.cuda.block_dim = schedule.threads
        segments, sources = register_tensor(i32, walk.shape), register_tensor(i32, walk.shape)
        is_sound = _are_sound(totals, count, size)
        if not is_sound:
            clear(new_lengths, length_words)
        elif size > 0:
            walk.find(segments, offsets, picks, size)
        for chunk, i in unrolled(*walk.shape):
            position = walk.position(chunk) + i
            sources[chunk, i] = _NOWHERE
            if is_sound and position < size:
                sources[chunk, i] = position + shifts[segments[chunk, i]]
        gather_indices(new_indices, indices, sources, size)
        if problem.weight_bytes > 0:
            gather_weights(new_weights, weights, sources, size)

    return [permute_segments]


def backward(problem: Gradient, schedule: CudaSchedule, target: Target):
    pick, walk = INDEX[problem.permute], Walk(i32, schedule)
    singles, whole_chunks = Elements(problem.dtype, 1), Elements(problem.dtype, CHUNK)

    @script
    def sum_uses(grad: singles.pointer, offsets: ~i32, use: i32, earlier: ~i32) -> f32:
        total, term = 0.0, 0.0
        while use != NO_USE:
            singles.load(~term, grad + offsets[use])
            total, use = total + term, earlier[use]
        return total

    @script
    def start(
        permute: ~pick,
        grad: singles.pointer,
        result: singles.pointer,
        starts: ~i32,
        offsets: ~i32,
        totals: ~i32,
        latest: ~i32,
        earlier: ~i32,
        rows: i64,
        picks: i64,
        count: i64,
        size: i64,
        in_order: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(rows, uses.THREADS)
        attrs.cuda.block_dim = uses.THREADS
        uses.forget_uses(latest, rows)

    @script
    def permute_segments_backward(
        grad: singles.pointer,
        result: singles.pointer,
        starts: ~i32,
        offsets: ~i32,
        totals: ~i32,
        latest: ~i32,
        earlier: ~i32,
        rows: i64,
        count: i64,
        size: i64,
    ):
        attrs.cuda.grid_dim = walk.blocks(count)
        attrs.cuda.block_dim = schedule.threads
        segments, sums = register_tensor(i32, walk.shape), register_tensor(f32, [CHUNK])
        is_sound = _are_sound(totals, count, size)
        if is_sound:
            walk.find(segments, starts, rows, count)
        for chunk in unrolled(schedule.chunks):
            first = walk.position(chunk)
            for i in unrolled(CHUNK):
                sums[i] = 0.0
                if is_sound and first + i < count:
                    row = segments[chunk, i]
                    sums[i] = sum_uses(grad + (first + i - starts[row]), offsets, latest[row], earlier)
            if first + CHUNK <= count:
                whole_chunks.store(result + first, sums)
            else:
                for i in unrolled(CHUNK):
                    if first + i < count:
                        singles.store(result + (first + i), ~sums[i])

    return [start, *uses.linking_stages(problem.permute), permute_segments_backward]
