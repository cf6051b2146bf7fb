from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u16, u32

from _hpex_kernels.fp8_cast.cpu.copies import STEP_VECTORS, Caster
from _hpex_kernels.fp8_cast.cpu.noise import noise_maker
from _hpex_kernels.fp8_cast.cpu.transposing import BAND_ROWS, tile_writer
from _hpex_kernels.fp8_cast.maths import Parameters, row_scaler, scales_of
from _hpex_kernels.fp8_cast.schedule import CpuTiles, Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.atomics import raise_to
from _hpex_kernels.lib.cpu.fp8 import elements_of
from _hpex_kernels.lib.cpu.loops import chunks, in_registers, parallel, share_of
from _hpex_kernels.lib.cpu.vector import reduce_lanes, splat, vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.lanewise import larger_size, to_bits
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller


def cast_kernel(problem: Problem, schedule: CpuTiles, target: Target):
    lanes, copies, columns = target.lanes, problem.copies, schedule.columns
    inputs, casters = elements_of(problem.input, lanes), [Caster(problem, copy, lanes) for copy in copies]
    parameters = Parameters([caster.pointer for caster in casters])
    scale_of = [row_scaler(copy, problem.is_in_bfloat16(copy)) for copy in copies]
    make_noise, write_tile, largest = noise_maker(lanes), tile_writer(schedule, lanes), reduce_lanes(larger_size, lanes)
    # Where each copy's tile starts, and where the last ends.
    tile_vectors = schedule.rows // BAND_ROWS * columns // lanes
    starts = [sum(copy.transposed for copy in copies[:n]) * tile_vectors for n in range(3)]

    @script
    def cast_piece(
        top: vec,
        x: inputs.pointer,
        bands: ~words,
        noise: ~u16,
        row: i32,
        left: i32,
        length: i32,
        width: i64,
        tensors: parameters.Tensors,
        scalars: parameters.Scalars,
    ) -> vec:
        """Of one row, from `x` on. Returns the new maximum."""
        values, factors = register_tensor(vec, [STEP_VECTORS]), register_tensor(f32, [2])
        for n in meta.range(len(copies)):
            factors[n] = scale_of[n](row, *parameters.scale(n, tensors, scalars))
        for at, count in chunks(length, STEP_VECTORS * lanes):
            for i in in_registers(STEP_VECTORS):
                values[i] = inputs.load(x + at + i * lanes, count - i * lanes)
                if problem.amax:
                    top = larger_size(top, values[i])
            for n in meta.range(len(copies)):
                outputs = [parameters.plain(n, tensors) + row * width + left, bands + starts[n]]
                scales = [scales_of(row, *parameters.scale(n, tensors, scalars)) + left, factors[n]]
                casters[n].cast_step(values, at, count, *outputs, noise, *scales)
        return top

    @script
    def fp8_cast(
        x: inputs.pointer,
        amax: ~u32,
        seed: ~i64,
        tensors: parameters.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: parameters.Scalars,
    ):
        across, down = ceil_div(width, columns), ceil_div(rows, schedule.rows)
        if problem.amax:
            amax[0] = u32(0)
        for worker in parallel(workers):
            tiles, noise = register_tensor(words, [starts[-1] + 1]), register_tensor(u16, [columns])
            sizes = splat(0.0)
            for task in share_of(down * across, workers).on(worker):
                top, left = cast(task // across * schedule.rows, i32), cast(task % across * columns, i32)
                height = smaller(cast(rows, i32) - top, i32(schedule.rows))
                length = smaller(cast(width, i32) - left, i32(columns))
                for step in range(height):
                    row, bands = top + step, ~tiles[step // BAND_ROWS * (columns // lanes)]
                    if problem.is_stochastic:
                        make_noise(noise, seed[0], row, left, length)
                    source = x + row_offset(row, *x_rows) + left
                    sizes = cast_piece(sizes, source, bands, noise, row, left, length, width, *tensors, *scalars)
                for n in meta.range(len(copies)):
                    if copies[n].transposed and height > 0:
                        transposed = parameters.transposed(n, tensors)
                        write_tile(transposed, ~tiles[starts[n]], top, left, height, length, rows)
            if problem.amax:
                raise_to(amax, to_bits(largest(~sizes)))

    return [fp8_cast]
