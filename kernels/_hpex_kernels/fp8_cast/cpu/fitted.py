from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u16, u32

from _hpex_kernels.fp8_cast.cpu.copies import STEP_VECTORS, Caster
from _hpex_kernels.fp8_cast.cpu.noise import noise_maker
from _hpex_kernels.fp8_cast.fitting import Scales, finite_or_nan, larger_finite_size
from _hpex_kernels.fp8_cast.schedule import CpuTiles, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.atomics import raise_to
from _hpex_kernels.lib.cpu.fp8 import elements_of
from _hpex_kernels.lib.cpu.loops import chunks, in_registers, parallel, share_of
from _hpex_kernels.lib.cpu.vector import reduce_lanes, splat, vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.lanewise import from_bits, larger_size, to_bits
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller


def cast_kernel(problem: Problem, schedule: CpuTiles, target: Target):
    lanes, copies, columns, scales = target.lanes, problem.copies, schedule.columns, Scales(problem)
    inputs, casters = elements_of(problem.input, lanes), [Caster(problem, copy, lanes) for copy in copies]
    make_noise, largest = noise_maker(lanes), reduce_lanes(larger_size, lanes)

    @script
    def cast_piece(
        top: vec, x: inputs.pointer, noise: ~u16, start: i64, length: i32, factors: ~f32, tensors: scales.Tensors
    ) -> vec:
        """Of one row, from `x` on, into the copies from `start` on. Returns the new maximum."""
        values, no_band = register_tensor(vec, [STEP_VECTORS]), register_tensor(words, [1])
        for at, count in chunks(length, STEP_VECTORS * lanes):
            for i in in_registers(STEP_VECTORS):
                values[i] = inputs.load(x + at + i * lanes, count - i * lanes)
                values[i] = finite_or_nan(values[i])
                top = larger_finite_size(top, values[i])
            for n in meta.range(len(copies)):
                plain = scales.copy(n, tensors) + start
                casters[n].cast_step(values, at, count, plain, no_band, noise, factors, factors[n])
        return top

    @script
    def fp8_fitted_cast(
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
        across, factors = ceil_div(width, columns), register_tensor(f32, [len(copies)])
        turns, is_due = 0, True
        scales.read(factors, *tensors)
        amax[0] = u32(0)
        while is_due:
            for worker in parallel(workers):
                noise, sizes = register_tensor(u16, [columns]), splat(0.0)
                own = register_tensor(f32, [len(copies)])  # a worker's copy of `factors` is const
                for n in meta.range(len(copies)):
                    own[n] = factors[n]
                for task in share_of(rows * across, workers).on(worker):
                    row, left = cast(task // across, i32), cast(task % across * columns, i32)
                    length = smaller(cast(width, i32) - left, i32(columns))
                    if row < rows:
                        if problem.is_stochastic:
                            make_noise(noise, seed[0], row, left, length)
                        source = x + row_offset(row, *x_rows) + left
                        sizes = cast_piece(sizes, source, noise, row * width + left, length, own, *tensors)
                raise_to(amax, to_bits(largest(~sizes)))
            turns += 1
            is_due = turns == 1 and scales.fit(factors, from_bits(amax[0]), margin)
        scales.report(inverses, factors)

    return [fp8_fitted_cast]
