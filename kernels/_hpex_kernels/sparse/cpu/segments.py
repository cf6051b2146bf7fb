"""Moving whole segments, and the gradient of that. The host has checked the totals of the prefix sums."""

from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.vector import prefetch
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.sparse.cpu.items import burst_copier
from _hpex_kernels.sparse.cpu.uses import adder, linker
from _hpex_kernels.sparse.cpu.walk import tasks, walker
from _hpex_kernels.sparse.maths import INDEX, ITEM, NO_USE
from _hpex_kernels.sparse.schedule import CpuSchedule, Gradient, Segments


def _prefetcher(item: DataType) -> Function:
    line = 64 // item.nbytes

    @script
    def prefetch_start(items: ~item):
        """Two lines. If the segment is longer, the hardware takes over."""
        prefetch(items)
        prefetch(items + line)

    return prefetch_start


def _mover(item: DataType, schedule: CpuSchedule, target: Target) -> Function:
    copy, prefetch_start, ahead = burst_copier(item, target.lanes), _prefetcher(item), schedule.ahead

    @script
    def move(
        segment: i32,
        begin: i32,
        end: i32,
        task_end: i32,
        items: ~item,
        moved: ~item,
        offsets: ~i32,
        shifts: ~i32,
        picks: i64,
        count: i64,
    ):
        if ahead > 0 and segment + ahead < picks:
            prefetch_start(items + (offsets[segment + ahead] + shifts[segment + ahead]))
        source = begin + shifts[segment]
        copy(moved + begin, items + source, end - begin, smaller(task_end - begin, cast(count, i32) - source))

    return walker(i32, schedule.tile, move)


def forward(problem: Segments, schedule: CpuSchedule, target: Target):
    index, weight = ITEM[problem.index_bytes], ITEM[problem.weight_bytes or problem.index_bytes]
    move_indices, move_weights = _mover(index, schedule, target), _mover(weight, schedule, target)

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
        for task in tasks(size, schedule.tile):
            move_indices(task, offsets, picks, size, indices, new_indices, offsets, shifts, picks, count)
            if problem.weight_bytes > 0:
                move_weights(task, offsets, picks, size, weights, new_weights, offsets, shifts, picks, count)

    return [permute_segments]


def backward(problem: Gradient, schedule: CpuSchedule, target: Target):
    pick, elements, ahead = INDEX[problem.permute], Elements(problem.dtype, target.lanes), schedule.ahead
    copy, prefetch_start = burst_copier(elements.item, target.lanes), _prefetcher(elements.item)
    link_uses, add_uses = linker(problem.permute), adder(elements, target.lanes, ~i32, lambda at, use: at[use])

    @script
    def gather(
        row: i32,
        begin: i32,
        end: i32,
        task_end: i32,
        grad: elements.pointer,
        result: elements.pointer,
        starts: ~i32,
        offsets: ~i32,
        latest: ~i32,
        earlier: ~i32,
        rows: i64,
        size: i64,
    ):
        if ahead > 0 and row + 2 * ahead < rows:  # in two steps, as the offset says what else to fetch
            prefetch(offsets + latest[row + 2 * ahead])
            prefetch(earlier + latest[row + 2 * ahead])
            if latest[row + ahead] != NO_USE:
                prefetch_start(grad + offsets[latest[row + ahead]])
        use, skipped = latest[row], begin - starts[row]
        if use != NO_USE and earlier[use] == NO_USE:
            source = offsets[use] + skipped
            copy(result + begin, grad + source, end - begin, smaller(task_end - begin, cast(size, i32) - source))
        else:
            add_uses(result + begin, grad + skipped, end - begin, use, earlier, offsets)

    walk = walker(i32, schedule.tile, gather)

    @script
    def permute_segments_backward(
        permute: ~pick,
        grad: elements.pointer,
        result: elements.pointer,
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
        link_uses(permute, latest, earlier, rows, picks)
        for task in tasks(count, schedule.tile):
            walk(task, starts, rows, count, grad, result, starts, offsets, latest, earlier, rows, size)

    return [permute_segments_backward]
