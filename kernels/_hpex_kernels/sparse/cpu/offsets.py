"""Prefix sums of the lengths, before and after the permutation. Each worker sums its share, and then scans it.

Only the totals saturate. If the data is bad the other sums may wrap, and the host stops at the totals.
"""

from hidet.lang import cast, i32, i64, u32

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.sparse.cpu.items import Integers
from _hpex_kernels.sparse.cpu.walk import share_start
from _hpex_kernels.sparse.maths import INDEX, SATURATED, is_below, saturated
from _hpex_kernels.sparse.schedule import CpuSchedule, Offsets


def offsets(problem: Offsets, schedule: CpuSchedule, target: Target):
    pick, length = INDEX[problem.permute], INDEX[problem.lengths]
    sum_lengths, sum_partials = (Integers(name, target.lanes).sum_of for name in (problem.lengths, "int32"))

    @script
    def scan_rows(lengths: ~length, starts: ~i32, first: i32, last: i32, width: i32, total: i64):
        if width == 1:
            for i in range(last - first):
                starts[first + i] = total
                total += cast(lengths[first + i], i32)
        else:
            row = first // width
            while first < last:
                if first == row * width:
                    starts[row] = saturated(total)
                end = smaller(row * width + width, last)
                total += sum_lengths(lengths + first, end - first)
                row, first = row + 1, end

    @script
    def sum_inputs(
        permute: ~pick,
        lengths: ~length,
        picked_lengths: ~length,
        starts: ~i32,
        offsets: ~i32,
        shifts: ~i32,
        partials: ~i32,
        totals: ~i32,
        rows: i64,
        width: i64,
        picks: i64,
        keeps_lengths: i64,
        input_workers: i64,
        output_workers: i64,
    ):
        count = rows * width
        for worker in parallel(input_workers):
            first, last = share_start(worker, input_workers, count), share_start(worker + 1, input_workers, count)
            total = sum_lengths(lengths + first, last - first)
            partials[worker] = saturated(total)
        for worker in parallel(input_workers):
            first, last = share_start(worker, input_workers, count), share_start(worker + 1, input_workers, count)
            scan_rows(lengths, starts, first, last, cast(width, i32), sum_partials(partials, worker))
        starts[rows] = saturated(sum_partials(partials, cast(input_workers, i32)))
        totals[0] = starts[rows]

    @script
    def scan_picks(
        first: i32,
        last: i32,
        permute: ~pick,
        picked_lengths: ~length,
        starts: ~i32,
        offsets: ~i32,
        shifts: ~i32,
        rows: i64,
        keeps_lengths: i64,
    ) -> i64:
        """The sums start from 0, whichever share this is."""
        total = i64(0)
        for i in range(last - first):
            row, source, size = permute[first + i], u32(0), u32(SATURATED)
            if is_below(row, rows):
                source = cast(starts[row], u32)
                size = cast(starts[row + 1], u32) - source
            if keeps_lengths != 0:
                picked_lengths[first + i] = size
            offsets[first + i], shifts[first + i] = total, source - total
            total += size
        return total

    @script
    def sum_outputs(
        permute: ~pick,
        picked_lengths: ~length,
        starts: ~i32,
        offsets: ~i32,
        shifts: ~i32,
        partials: ~i32,
        totals: ~i32,
        rows: i64,
        picks: i64,
        keeps_lengths: i64,
        output_workers: i64,
    ):
        for worker in parallel(output_workers):
            first, last = share_start(worker, output_workers, picks), share_start(worker + 1, output_workers, picks)
            total = scan_picks(first, last, permute, picked_lengths, starts, offsets, shifts, rows, keeps_lengths)
            partials[worker] = saturated(total)
        if output_workers > 1:
            for worker in parallel(output_workers):
                first, last = share_start(worker, output_workers, picks), share_start(worker + 1, output_workers, picks)
                before = sum_partials(partials, worker)
                for i in range(last - first):
                    offsets[first + i] = offsets[first + i] + before
                    shifts[first + i] = shifts[first + i] - before
        offsets[picks] = saturated(sum_partials(partials, cast(output_workers, i32)))
        totals[1] = offsets[picks]

    return [sum_inputs, sum_outputs]
