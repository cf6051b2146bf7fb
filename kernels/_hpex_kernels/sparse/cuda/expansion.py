"""From a permutation of segments to one of their items. An item with no segment, or with a bad pick, is 0."""

from hidet.lang import attrs, cast, i32, i64, register_tensor

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.sparse.cuda.walk import Walk, chunk_mover
from _hpex_kernels.sparse.maths import INDEX, is_below
from _hpex_kernels.sparse.schedule import CHUNK, CudaSchedule, Expansion


def expand(problem: Expansion, schedule: CudaSchedule, target: Target):
    pick, position, offset = (INDEX[name] for name in problem)
    walk, move_chunk = Walk(offset, schedule), chunk_mover(position)

    @script
    def expand_permute(
        permute: ~pick,
        starts: ~position,
        offsets: ~offset,
        result: ~position,
        is_bad: ~i32,
        rows: i64,
        picks: i64,
        size: i64,
    ):
        attrs.cuda.grid_dim = walk.blocks(size)
        attrs.cuda.block_dim = schedule.threads
        segments, numbers = register_tensor(i32, walk.shape), register_tensor(position, [CHUNK])
        walk.find(segments, offsets, picks, size)
        for chunk in unrolled(schedule.chunks):
            first = walk.position(chunk)
            for i in unrolled(CHUNK):
                segment, numbers[i] = segments[chunk, i], 0
                if picks > 0 and offsets[segment] <= first + i < offsets[segment + 1]:
                    if is_below(permute[segment], rows):
                        numbers[i] = cast(starts[permute[segment]], i64) - offsets[segment] + (first + i)
            move_chunk(result + first, numbers, result + first, size - first)

    return [expand_permute]
