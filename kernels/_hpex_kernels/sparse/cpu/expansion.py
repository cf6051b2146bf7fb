"""From a permutation of segments to one of their items. Nothing is written unless the data is sound."""

from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.vector import prefetch
from _hpex_kernels.lib.cpu.words import store_words
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.sparse.cpu.items import BURST, Integers
from _hpex_kernels.sparse.cpu.walk import least_task, tasks, walker
from _hpex_kernels.sparse.maths import INDEX
from _hpex_kernels.sparse.schedule import CpuSchedule, Expansion


def expand(problem: Expansion, schedule: CpuSchedule, target: Target):
    pick, position, offset = (INDEX[name] for name in problem)
    of_picks, of_inputs, of_outputs = (Integers(name, target.lanes) for name in problem)
    width, tile, ahead = of_inputs.count, schedule.tile, schedule.ahead
    vectors = BURST // width

    @script
    def count_up(target: ~position, end: ~position, first: i64):
        """In whole bursts, and at least one."""
        numbers, is_done = of_inputs.rising(first), False
        while not is_done:
            for vector in in_registers(vectors):
                store_words(target + vector * width, numbers)
                numbers = of_inputs.plus(numbers, width)
            target = target + BURST
            is_done = target >= end

    @script
    def number(
        segment: i32,
        begin: i32,
        end: i32,
        task_end: i32,
        permute: ~pick,
        starts: ~position,
        offsets: ~offset,
        result: ~position,
        picks: i64,
    ):
        first, whole = cast(starts[permute[segment]], i64) - offsets[segment] + begin, (end - begin) // BURST * BURST
        if whole > 0:
            count_up(result + begin, result + (begin + whole), first)
        for i in range(end - begin - whole):
            result[begin + whole + i] = first + whole + i

    @script
    def number_inner(
        segment: i64,
        begin: i64,
        end: i64,
        permute: ~pick,
        starts: ~position,
        offsets: ~offset,
        result: ~position,
        picks: i64,
    ):
        if ahead > 0 and segment + ahead < picks:
            prefetch(starts + permute[segment + ahead])
        count_up(result + begin, result + end, starts[permute[segment]])

    walk = walker(offset, number, number_inner, BURST)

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
        is_bad[0] = starts[0] < 0 or offsets[0] != 0 or offsets[picks] != size
        for task in tasks(larger(picks, rows), tile):
            first = task * tile
            some_picks, some_rows = smaller(picks - first, i64(tile)), smaller(rows - first, i64(tile))
            if some_picks > 0 and not of_picks.all_between(permute + first, some_picks, 0, rows - 1):
                is_bad[0] = 1
            if some_picks > 0 and not of_outputs.never_decrease(offsets + first, some_picks):
                is_bad[0] = 1
            if some_rows > 0 and not of_inputs.never_decrease(starts + first, some_rows):
                is_bad[0] = 1
        if is_bad[0] == 0:
            items = least_task(size, tile)
            for task in tasks(size, items):
                walk(task, items, offsets, picks, size, permute, starts, offsets, result, picks)

    return [expand_permute]
