"""Only the device knows whether a scale fitted. So the second cast is always launched, and mostly returns at once."""

from hidet.ir.expr import Cast
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, repeat, spatial, u32, u64
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.fp8_cast.cuda.groups import CODE_WORDS, Caster, Groups
from _hpex_kernels.fp8_cast.fitting import Scales, finite_or_nan, larger_finite_size
from _hpex_kernels.fp8_cast.schedule import GROUP, CudaRuns, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.atomics import raise_to
from _hpex_kernels.lib.cuda.reduce import WARP, reduce_threads
from _hpex_kernels.lib.lanewise import from_bits, larger_size, to_bits
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller, unrolled


def cast_kernel(problem: Problem, schedule: CudaRuns, target: Target):
    threads, groups, copies, scales = schedule.threads, schedule.groups, problem.copies, Scales(problem)
    inputs, casters = Groups(problem.input, problem.aligned, target), [Caster(problem, copy, target) for copy in copies]
    mapping, largest = repeat(groups, 1, attrs="uu") * spatial(1, threads), reduce_threads(larger_size, threads, 1)
    no_tensor = Cast(u64(0), ~f32)

    @script
    def cast_run(
        x: inputs.pointer, seed: ~i64, factors: ~f32, rows: i64, width: i64, tensors: scales.Tensors, x_rows: Rows
    ) -> f32:
        """The block's consecutive groups, which may span rows. Returns the thread's maximum."""
        across, first, top = ceil_div(width, GROUP), cast(blockIdx.x, i64) * (groups * threads), 0.0
        values, codes = register_tensor(f32, [groups, GROUP]), register_tensor(u32, [CODE_WORDS])
        row, column = register_tensor(i32, [groups]), register_tensor(i32, [groups])
        for turn, thread in mapping.on(threadIdx.x):
            task = smaller(first + turn * threads + thread, rows * across - 1)
            row[turn] = 0 if rows == 1 else cast(task // across, i32)  # a dense tensor comes as one row
            column[turn] = cast(task - row[turn] * across, i32) * GROUP
            source = x + row_offset(row[turn], *x_rows) + column[turn]
            inputs.load(~values[turn, 0], source, cast(width, i32) - column[turn])
        for turn, thread in mapping.on(threadIdx.x):
            for i in unrolled(GROUP):
                values[turn, i] = finite_or_nan(values[turn, i])
                top = larger_finite_size(top, values[turn, i])
            if first + turn * threads + thread < rows * across:
                for n in meta.range(len(copies)):
                    where = [scales.copy(n, tensors), seed, row[turn], column[turn], width]
                    casters[n].cast_group(codes, ~values[turn, 0], *where, no_tensor, factors[n], *x_rows)
        return top

    @script
    def clear_amax(
        x: inputs.pointer,
        amax: ~u32,
        inverses: ~f32,
        seed: ~i64,
        tensors: scales.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        margin: i64,
        x_rows: Rows,
    ):
        attrs.cuda.grid_dim = 1
        attrs.cuda.block_dim = WARP
        if threadIdx.x == 0:
            amax[0] = u32(0)

    @script
    def cast_and_measure(
        x: inputs.pointer,
        amax: ~u32,
        inverses: ~f32,
        seed: ~i64,
        tensors: scales.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        margin: i64,
        x_rows: Rows,
    ):
        attrs.cuda.grid_dim = ceil_div(rows * ceil_div(width, GROUP), groups * threads)
        attrs.cuda.block_dim = threads
        factors = register_tensor(f32, [len(copies)])
        scales.read(factors, *tensors)
        top = cast_run(x, seed, factors, rows, width, *tensors, *x_rows)
        top = largest(top)
        if threadIdx.x == 0:
            raise_to(amax, to_bits(top))

    @script
    def cast_again(
        x: inputs.pointer,
        amax: ~u32,
        inverses: ~f32,
        seed: ~i64,
        tensors: scales.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        margin: i64,
        x_rows: Rows,
    ):
        attrs.cuda.grid_dim = ceil_div(rows * ceil_div(width, GROUP), groups * threads)
        attrs.cuda.block_dim = threads
        factors = register_tensor(f32, [len(copies)])
        scales.read(factors, *tensors)
        if scales.fit(factors, from_bits(amax[0]), margin):
            cast_run(x, seed, factors, rows, width, *tensors, *x_rows)
        if blockIdx.x == 0 and threadIdx.x == 0:
            scales.report(inverses, factors)

    return [clear_amax, cast_and_measure, cast_again]
