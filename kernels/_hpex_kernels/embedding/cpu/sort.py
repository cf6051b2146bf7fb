"""One pass of a stable radix sort on the CPU. Each worker counts, and then moves, one run of the entries."""

from hidet.lang import cast, f32, i32, i64

from _hpex_kernels.embedding.schedule import CpuSort, SortProblem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.cpu.vector import prefetch
from _hpex_kernels.lib.script import script, smaller


def sort_by_digit(problem: SortProblem, schedule: CpuSort, target: Target):
    @script
    def sort(
        entries: ~i64,
        scales: ~f32,
        sorted_entries: ~i64,
        sorted_scales: ~f32,
        counts: ~i32,
        total: i64,
        shift: i64,
        digits: i64,
        workers: i64,
    ):
        run = ceil_div(total, workers)
        for worker in parallel(workers):
            mine, first = counts + worker * digits, worker * run
            for digit in range(digits):
                mine[digit] = 0
            for step in range(cast(smaller(run, total - first), i32)):
                mine[entries[first + step] >> shift & digits - 1] += 1

        before = 0
        for digit in range(digits):
            for worker in range(workers):
                count = counts[worker * digits + digit]
                counts[worker * digits + digit] = before
                before += count

        for worker in parallel(workers):
            mine, first = counts + worker * digits, worker * run
            for step in range(cast(smaller(run, total - first), i32)):
                entry = entries[first + step]
                slot = mine[entry >> shift & digits - 1]
                mine[entry >> shift & digits - 1] = slot + 1
                sorted_entries[slot] = entry
                prefetch(sorted_entries + slot + 8)  # there are more streams than the hardware follows
                if problem.scaled:
                    sorted_scales[slot] = scales[first + step]

    return [sort]
