"""Making one copy of a step of a row. A step is four vectors, whose codes fill one."""

from hidet.lang import f32, i32, register_tensor, u8, u16

from _hpex_kernels.fp8_cast.cpu.transposing import stage
from _hpex_kernels.fp8_cast.maths import bits_in_bfloat16, scale_rounder
from _hpex_kernels.fp8_cast.schedule import Copy, Problem
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.fp8 import elements_of
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.packing import BYTE_VECTORS, store_bytes
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.fp8 import nearest_encoder, stochastic_encoder
from _hpex_kernels.lib.lanewise import from_bits, to_bits
from _hpex_kernels.lib.script import script

STEP_VECTORS = BYTE_VECTORS


def _code_storer(lanes: int):
    @script
    def store_codes(place: ~u8, codes: ~words, count: i32):
        if count >= STEP_VECTORS * lanes:
            store_bytes(place, codes)
        else:
            whole = register_tensor(u8, [STEP_VECTORS * lanes])
            store_bytes(whole, codes)
            for i in range(count):
                place[i] = whole[i]

    return store_codes


def _encoder(problem: Problem, copy: Copy, lanes: int):
    nearest, stochastic = nearest_encoder(copy.dtype, vec), stochastic_encoder(copy.dtype, vec, saturates_infinity=True)
    high_halves = Elements("bfloat16", lanes)

    @script
    def encode(products: vec, noise: ~u16) -> words:
        if problem.is_in_bfloat16(copy):
            products = from_bits(bits_in_bfloat16(products))
        if copy.stochastic:
            return stochastic(products, to_bits(high_halves.load(noise, lanes)))
        return nearest(products)

    return encode


class Caster:
    """`cast_step(values, at, count, plain, band, noise, scales, factor)`. `at` counts from where the pointers are."""

    def __init__(self, problem: Problem, copy: Copy, lanes: int):
        outputs, floats, store_codes = elements_of(copy.dtype, lanes), Elements("float32", lanes), _code_storer(lanes)
        rounded = scale_rounder(problem.is_in_bfloat16(copy), vec)
        encode = _encoder(problem, copy, lanes) if copy.is_fp8 else None

        @script
        def scaled(values: vec, scales: ~f32, factor: f32, count: i32) -> vec:
            if copy.scale == "columns":
                return values * rounded(floats.load(scales, count))
            return values * factor

        @script
        def cast_step(
            values: ~vec,
            at: i32,
            count: i32,
            plain: outputs.pointer,
            band: ~words,
            noise: ~u16,
            scales: ~f32,
            factor: f32,
        ):
            codes = register_tensor(words, [STEP_VECTORS])
            for i in in_registers(STEP_VECTORS):
                products = scaled(values[i], scales + at + i * lanes, factor, count - i * lanes)
                if copy.is_fp8:
                    codes[i] = encode(products, noise + at + i * lanes)
                else:
                    outputs.store(plain + at + i * lanes, products, count - i * lanes)
                if copy.transposed:
                    stage(band + at // lanes + i, codes[i])
            if copy.is_fp8 and copy.plain:
                store_codes(plain + at, codes, count)

        self.pointer, self.cast_step = outputs.pointer, cast_step
