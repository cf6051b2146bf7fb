"""Moving whole segments, and the gradient of that. The host has checked the totals of the prefix sums."""

from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.vector import prefetch
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.sparse.cpu.copies import Copier
from _hpex_kernels.sparse.cpu.uses import adder, linker
from _hpex_kernels.sparse.cpu.walk import task_size, tasks, walker
from _hpex_kernels.sparse.maths import INDEX, ITEM, NO_USE
from _hpex_kernels.sparse.schedule import CpuSchedule, Gradient, Segments


def _mover(item: DataType, copier: Copier, schedule: CpuSchedule) -> Function:
    ahead = schedule.ahead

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
        streams: bool,
    ):
        copier.copy(moved + begin, items + (begin + shifts[segment]), end - begin, streams)

    @script
    def move_inner(
        segment: i64,
        begin: i64,
        end: i64,
        items: ~item,
        moved: ~item,
        offsets: ~i32,
        shifts: ~i32,
        picks: i64,
        count: i64,
        streams: bool,
    ):
        if ahead > 0 and segment + ahead < picks:
            copier.prefetch_start(items + (offsets[segment + ahead] + shifts[segment + ahead]))
        source = begin + shifts[segment]
        copier.copy_segment(moved + begin, items + source, end - begin, count - source, streams)

    return walker(i32, move, move_inner, copier.burst)


def forward(problem: Segments, schedule: CpuSchedule, target: Target):
    index, weight = ITEM[problem.index_bytes], ITEM[problem.weight_bytes or problem.index_bytes]
    of_indices, of_weights = (Copier(item, target.lanes, schedule.streams_from) for item in (index, weight))
    move_indices, move_weights = _mover(index, of_indices, schedule), _mover(weight, of_weights, schedule)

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
        tile, streams = task_size(size, picks, schedule.tile), of_indices.should_stream(new_indices, size)
        for task in tasks(size, tile):
            move_indices(task, tile, offsets, picks, size, indices, new_indices, offsets, shifts, picks, count, streams)
            if problem.weight_bytes > 0:
                move_weights(
                    task, tile, offsets, picks, size, weights, new_weights, offsets, shifts, picks, count, streams
                )
            of_indices.finish(streams)

    return [permute_segments]


def backward(problem: Gradient, schedule: CpuSchedule, target: Target):
    pick, elements, ahead = INDEX[problem.permute], Elements(problem.dtype, target.lanes), schedule.ahead
    copier = Copier(elements.item, target.lanes, schedule.streams_from)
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
        streams: bool,
    ):
        if ahead > 0 and row + 2 * ahead < rows:  # in two steps, as the offset says what else to fetch
            prefetch(offsets + latest[row + 2 * ahead])
            prefetch(earlier + latest[row + 2 * ahead])
            if latest[row + ahead] != NO_USE:
                copier.prefetch_start(grad + offsets[latest[row + ahead]])
        use, skipped = latest[row], begin - starts[row]
        if use != NO_USE and earlier[use] == NO_USE:
            source = offsets[use] + skipped
            room = smaller(task_end - begin, cast(size, i32) - source)
            copier.copy_segment(result + begin, grad + source, end - begin, room, streams)
        else:
            add_uses(result + begin, grad + skipped, end - begin, use, earlier, offsets)

    walk = walker(i32, gather)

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
        tile, streams = task_size(count, rows, schedule.tile), copier.should_stream(result, count)
        for task in tasks(count, tile):
            walk(task, tile, starts, rows, count, grad, result, starts, offsets, latest, earlier, rows, size, streams)
            copier.finish(streams)

    return [permute_segments_backward]
