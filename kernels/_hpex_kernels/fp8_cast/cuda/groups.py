"""What a thread does with one group of a row. Only the first `count` of its values exist."""

from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u8, u16, u32

from _hpex_kernels.fp8_cast.maths import Scale, row_scaler, scale_rounder, scales_of
from _hpex_kernels.fp8_cast.schedule import GROUP, Copy, Problem
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda.elements import PACK, WIDEN, WORDS
from _hpex_kernels.lib.cuda.fp8 import elements_of, fp8_packer
from _hpex_kernels.lib.fp8 import stochastic_encoder
from _hpex_kernels.lib.philox import philox
from _hpex_kernels.lib.script import script, unrolled

CODE_WORDS = GROUP // 4


class Groups:
    """Access to groups of one dtype: as vectors if they are aligned, and otherwise value by value."""

    def __init__(self, dtype: str, aligned: bool, target: Target):
        elements = elements_of(dtype, GROUP if aligned else 1, target)
        self.pointer = elements.pointer

        @script
        def load(values: ~f32, source: self.pointer, count: i32):
            if aligned:
                elements.load(values, source)
            else:
                for i in unrolled(GROUP):
                    values[i] = 0.0
                    if i < count:
                        elements.load(~values[i], source + i)

        @script
        def store(place: self.pointer, values: ~f32, count: i32):
            if aligned:
                elements.store(place, values)
            else:
                for i in unrolled(GROUP):
                    if i < count:
                        elements.store(place + i, ~values[i])

        @script
        def store_codes(place: ~u8, codes: ~u32, count: i32):
            if aligned:
                cast(place, ~WORDS[CODE_WORDS])[0] = cast(codes, ~WORDS[CODE_WORDS])[0]
            else:
                for i in unrolled(GROUP):
                    if i < count:
                        place[i] = cast(codes[i // 4] >> (i % 4 * 8), u8)

        self.load, self.store, self.store_codes = load, store, store_codes


def _multiplier(problem: Problem, copy: Copy, target: Target):
    in_bfloat16, floats = problem.is_in_bfloat16(copy), Groups("float32", problem.aligned, target)
    scale_of, rounded = row_scaler(copy, in_bfloat16), scale_rounder(in_bfloat16, f32)
    pack, widen = PACK["bfloat16"], WIDEN["bfloat16"]

    @script
    def multiply(products: ~f32, values: ~f32, row: i32, column: i32, count: i32, scale: Scale):
        if copy.scale == "columns":
            floats.load(products, scales_of(row, *scale) + column, count)
            for i in unrolled(GROUP):
                products[i] = values[i] * rounded(products[i])
        else:
            factor = scale_of(row, *scale)
            for i in unrolled(GROUP):
                products[i] = values[i] * factor
        if in_bfloat16 and copy.is_fp8:
            for i in unrolled(GROUP // 2):
                pair = pack(products[2 * i], products[2 * i + 1])
                products[2 * i], products[2 * i + 1] = widen(cast(pair, u16)), widen(cast(pair >> 16, u16))

    return multiply


def _encoder(copy: Copy, target: Target):
    pack, encode = fp8_packer(copy.dtype, target), stochastic_encoder(copy.dtype, f32, saturates_infinity=True)

    @script
    def encode_group(codes: ~u32, values: ~f32, seed: ~i64, row: i32, column: i32):
        if copy.stochastic:
            noise = register_tensor(u32, [4])
            noise[0], noise[1], noise[2], noise[3] = cast(column // GROUP, u32), cast(row, u32), u32(0), u32(0)
            philox(noise, seed[0])
            codes[0], codes[1] = u32(0), u32(0)
            for i in meta.range(GROUP):
                share = noise[i // 2] & u32(0xFFFF0000) if i % 2 else noise[i // 2] << 16
                codes[i // 4] = codes[i // 4] | encode(values[i], share) << (i % 4 * 8)
        else:
            for i in unrolled(CODE_WORDS):
                codes[i] = pack(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3])

    return encode_group


class Caster:
    """`cast_group(codes, values, plain, seed, row, column, width, *scale)` makes one copy of a group.

    It stores the plain copy, if there is one, and leaves the codes of an 8-bit copy for the transposed one.
    """

    def __init__(self, problem: Problem, copy: Copy, target: Target):
        outputs, multiply = Groups(copy.dtype, problem.aligned, target), _multiplier(problem, copy, target)
        encode = _encoder(copy, target) if copy.is_fp8 else None

        @script
        def cast_group(
            codes: ~u32,
            values: ~f32,
            plain: outputs.pointer,
            seed: ~i64,
            row: i32,
            column: i32,
            width: i64,
            scale: Scale,
        ):
            products, count = register_tensor(f32, [GROUP]), cast(width, i32) - column
            multiply(products, values, row, column, count, *scale)
            if copy.is_fp8:
                encode(codes, products, seed, row, column)
                if copy.plain:
                    outputs.store_codes(plain + row * width + column, codes, count)
            else:
                outputs.store(plain + row * width + column, products, count)

        self.pointer, self.cast_group = outputs.pointer, cast_group
