"""From a permutation of segments to one of their items. Nothing is written unless the data is sound."""

from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.vector import prefetch
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.sparse.cpu.items import BURST, Integers, store
from _hpex_kernels.sparse.cpu.walk import tasks, walker
from _hpex_kernels.sparse.maths import INDEX
from _hpex_kernels.sparse.schedule import CpuSchedule, Expansion


def expand(problem: Expansion, schedule: CpuSchedule, target: Target):
    pick, position, offset = (INDEX[name] for name in problem)
    of_picks, of_inputs, of_outputs = (Integers(name, target.lanes) for name in problem)
    width, tile, ahead = of_inputs.count, schedule.tile, schedule.ahead
    vectors = BURST // width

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
        if ahead > 0 and segment + ahead < picks:
            prefetch(starts + permute[segment + ahead])
        shift = cast(starts[permute[segment]], i64) - offsets[segment]
        while begin < end and begin + BURST <= task_end:  # the next segment overwrites what goes past the end
            for vector in in_registers(vectors):
                store(result + (begin + vector * width), of_inputs.rising(shift + begin + vector * width))
            begin += BURST
        for i in range(end - begin):
            result[begin + i] = shift + begin + i

    walk = walker(offset, number)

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
            for task in tasks(size, tile):
                walk(task, tile, offsets, picks, size, permute, starts, offsets, result, picks)

    return [expand_permute]
