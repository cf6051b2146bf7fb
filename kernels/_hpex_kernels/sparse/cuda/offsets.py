"""Prefix sums of the lengths, before and after the permutation. Each has one item more, which gets the total."""

from hidet.ir.expr import Expr, if_then_else
from hidet.lang import attrs, cast, i32, i64, register_tensor

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.sparse.cuda.scan import Scan
from _hpex_kernels.sparse.maths import INDEX, SATURATED, is_below, saturated, saturating_sum
from _hpex_kernels.sparse.schedule import CHUNK, CudaSchedule, Offsets


def _term(values: Expr, at: Expr, count: Expr) -> Expr:
    return if_then_else(at < count, saturated(values[at]), 0)


def offsets(problem: Offsets, schedule: CudaSchedule, target: Target):
    pick, length, scan = INDEX[problem.permute], INDEX[problem.lengths], Scan(saturating_sum, schedule)

    @script
    def fold_inputs(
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
        attrs.cuda.grid_dim = input_workers - 1  # no block comes after the last
        attrs.cuda.block_dim = schedule.threads
        turns, total = scan.turns(rows * width + 1, input_workers), 0
        for turn in range(turns):
            for i in unrolled(CHUNK):
                total = saturating_sum(total, _term(lengths, scan.first_item(turn, turns) + i, rows * width))
        scan.publish(partials, total)

    @script
    def scan_inputs(
        lengths: ~length, starts: ~i32, partials: ~i32, totals: ~i32, rows: i64, width: i64, input_workers: i64
    ):
        attrs.cuda.grid_dim = input_workers
        attrs.cuda.block_dim = schedule.threads
        values, befores = register_tensor(i32, [CHUNK]), register_tensor(i32, [CHUNK])
        count = cast(rows * width, i32)
        turns, carry = scan.turns(count + 1, input_workers), scan.before_block(partials)
        for turn in range(turns):
            first = scan.first_item(turn, turns)
            for i in unrolled(CHUNK):
                values[i] = _term(lengths, first + i, count)
            scan.before_items(befores, values, ~carry)
            for i in unrolled(CHUNK):
                if first + i <= count and (first + i) % cast(width, i32) == 0:
                    starts[(first + i) // cast(width, i32)] = befores[i]
                if first + i == count:
                    totals[0] = befores[i]

    @script
    def fold_outputs(
        permute: ~pick,
        starts: ~i32,
        offsets: ~i32,
        shifts: ~i32,
        partials: ~i32,
        rows: i64,
        picks: i64,
        output_workers: i64,
    ):
        """For now, `offsets` gets the sizes and `shifts` the sources."""
        attrs.cuda.grid_dim = output_workers
        attrs.cuda.block_dim = schedule.threads
        turns, total = scan.turns(picks + 1, output_workers), 0
        for turn in range(turns):
            for i in unrolled(CHUNK):
                use = scan.first_item(turn, turns) + i
                if use < picks:
                    row, source, size = permute[use], 0, SATURATED
                    if is_below(row, rows):
                        source, size = starts[row], starts[row + 1] - starts[row]
                    shifts[use], offsets[use] = source, size
                    total = saturating_sum(total, size)
        scan.publish(partials, total)

    @script
    def scan_outputs(
        picked_lengths: ~length,
        offsets: ~i32,
        shifts: ~i32,
        partials: ~i32,
        totals: ~i32,
        picks: i64,
        keeps_lengths: i64,
        output_workers: i64,
    ):
        attrs.cuda.grid_dim = output_workers
        attrs.cuda.block_dim = schedule.threads
        sizes, befores = register_tensor(i32, [CHUNK]), register_tensor(i32, [CHUNK])
        turns, carry = scan.turns(picks + 1, output_workers), scan.before_block(partials)
        for turn in range(turns):
            first = scan.first_item(turn, turns)
            for i in unrolled(CHUNK):
                sizes[i] = _term(offsets, first + i, picks)
            scan.before_items(befores, sizes, ~carry)
            for i in unrolled(CHUNK):
                if first + i < picks:
                    offsets[first + i] = befores[i]
                    shifts[first + i] -= befores[i]
                    if keeps_lengths != 0:
                        picked_lengths[first + i] = sizes[i]
                if first + i == picks:
                    offsets[picks], totals[1] = befores[i], befores[i]

    return [fold_inputs, scan_inputs, fold_outputs, scan_outputs]
