"""Dequantising on CUDA. A task is 16 bytes of output, in each of several rows of one group."""

from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, spatial, u32
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.int4.maths import biased, dequantized
from _hpex_kernels.int4.schedule import PER_WORD, CudaSchedule, Problem
from _hpex_kernels.kernel import Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled


def dequantize(problem: Problem, schedule: CudaSchedule, target: Target):
    lanes, rows, threads = access_lanes(problem.output), schedule.rows, schedule.threads
    scales, outputs = Elements(problem.scale, lanes), Elements(problem.output, lanes)
    zeros = Elements(problem.zero_point if problem.has_float_zeros else problem.scale, lanes)
    zero_pointer = zeros.pointer if problem.has_float_zeros else ~u32

    @script
    def bits_from(row: ~u32, column: i32) -> u32:
        """With the column's value at the bottom."""
        return row[column // PER_WORD] >> cast(column % PER_WORD * 4, u32)

    @script
    def load_zero_points(shifts: ~f32, row: zero_pointer, column: i32):
        if problem.zero_point == "packed":
            bits = bits_from(row, column)
            for i in unrolled(lanes):
                shifts[i] = biased(problem, bits >> cast(4 * i, u32))
        elif problem.has_float_zeros:
            zeros.load(shifts, row + column)

    @script
    def int4(
        packed: ~u32,
        scale: scales.pointer,
        zero_point: zero_pointer,
        y: outputs.pointer,
        groups: i64,
        group_rows: i64,
        width: i64,
        packed_layout: Rows,
        scale_layout: Rows,
        zero_layout: Rows,
        workers: i64,
    ):
        attrs.cuda.grid_dim = ceil_div(groups * ceil_div(group_rows, rows) * (width // lanes), threads)
        attrs.cuda.block_dim = threads
        across, down = width // lanes, cast(ceil_div(group_rows, rows), i32)
        for in_block in spatial(threads).on(threadIdx.x):
            task = cast(blockIdx.x, i64) * threads + in_block
            band, column = cast(task // across, i32), cast(task % across, i32) * lanes
            group, top = band // down, band % down * rows
            if group < groups:
                first_row, height = group * cast(group_rows, i32) + top, cast(group_rows, i32) - top
                bits = register_tensor(u32, [rows])
                for step in unrolled(rows):
                    if step < height:
                        bits[step] = bits_from(packed + row_offset(first_row + step, *packed_layout), column)
                factors, shifts, values = [register_tensor(f32, [lanes]) for _ in [0, 1, 2]]
                scales.load(factors, scale + row_offset(group, *scale_layout) + column)
                load_zero_points(shifts, zero_point + row_offset(group, *zero_layout), column)
                for step in unrolled(rows):
                    if step < height:
                        for i in unrolled(lanes):
                            values[i] = dequantized(problem, bits[step] >> cast(4 * i, u32), shifts[i], factors[i])
                        outputs.store(y + (first_row + step) * width + column, values)

    return [int4]
