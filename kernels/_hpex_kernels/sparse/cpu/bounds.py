"""Checking bags of indices. Vectors look for faults, and plain loops count and repair the few that there are."""

from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.atomics import add_to_long
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.sparse.cpu.items import Integers
from _hpex_kernels.sparse.cpu.walk import tasks, walker
from _hpex_kernels.sparse.maths import INDEX, clamped, double_counts, is_bad_index
from _hpex_kernels.sparse.schedule import Bounds, CpuSchedule


def check(problem: Bounds, schedule: CpuSchedule, target: Target):
    height, index, offset = (INDEX[name] for name in problem)
    of_indices, of_offsets = Integers(problem.indices, target.lanes), Integers(problem.offsets, target.lanes)
    tile, largest_index = schedule.tile, i64(int(index.max_value))

    @script
    def repair_offsets(offsets: ~offset, starts: ~i32, batch: i64, bags: i64, size: i64, repairs: i64) -> i64:
        faults, reached = i64(0), 0
        if bags > 0:
            faults -= double_counts(offsets, bags, size)
        for bag in range(cast(bags, i32) + 1):
            reached = cast(size, i32) if bag == bags else larger(reached, clamped(offsets[bag], size))
            if offsets[bag] != reached:
                faults += 1
                if repairs != 0:
                    offsets[bag] = reached
            if bag % cast(batch, i32) == 0:
                starts[bag // cast(batch, i32)] = reached
        return faults

    @script
    def check_table(
        table: i32, begin: i32, end: i32, task_end: i32, rows: ~height, indices: ~index, faults: ~i64, repairs: i64
    ):
        most = smaller(larger(cast(rows[table], i64), i64(0)) - 1, largest_index)
        if not of_indices.all_between(indices + begin, end - begin, -1, most):
            found = i64(0)
            for i in range(end - begin):
                if is_bad_index(indices[begin + i], rows[table]):
                    found += 1
                    if repairs != 0:
                        indices[begin + i] = 0
            add_to_long(faults, found)

    walk = walker(i32, check_table)

    @script
    def bounds_check(
        rows: ~height,
        indices: ~index,
        offsets: ~offset,
        faults: ~i64,
        starts: ~i32,
        partials: ~i32,
        tables: i64,
        batch: i64,
        size: i64,
        repairs: i64,
        workers: i64,
    ):
        bags = tables * batch
        faults[0] = 0
        if offsets[0] < 0 or offsets[bags] != size:
            faults[0] = 1
        for task in tasks(bags, tile):
            if not of_offsets.never_decrease(offsets + task * tile, smaller(bags - task * tile, i64(tile))):
                add_to_long(faults, 1)
        if faults[0] == 0:
            for table in range(cast(tables, i32) + 1):
                starts[table] = offsets[table * batch]
        else:
            faults[0] = repair_offsets(offsets, starts, batch, bags, size, repairs)
        for task in tasks(size, tile):
            walk(task, tile, starts, tables, size, rows, indices, faults, repairs)

    return [bounds_check]
