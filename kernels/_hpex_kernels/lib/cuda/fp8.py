"""Converting 8-bit floats, with `cvt` from sm_89 on and with bit operations before. The results are the same."""

from hidet.ir.func import Function
from hidet.lang import asm, cast, f32, register_tensor, u8, u16, u32

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda.elements import WIDEN, WORDS, Elements
from _hpex_kernels.lib.fp8 import FORMATS, decoder, nearest_encoder, stochastic_encoder
from _hpex_kernels.lib.script import primitive, script, unrolled

pick_bytes = primitive("pick_bytes", [u32, u32, u32], u32, "__byte_perm(a, b, c)")
"""`pick_bytes(low, high, choice)`: each of the four hexadecimal digits of `choice` names one of the eight bytes."""

_TWICE_256 = u32(0x5C005C00)  # in float16


def has_fp8(target: Target) -> bool:
    """Whether the GPU has instructions for the 8-bit floats."""
    return target.generation >= 89


def fp8_packer(dtype: str, target: Target) -> Function:
    """`pack(a, b, c, d)` rounds four floats as `nearest_encoder` does, into a word whose lowest byte is `a`."""
    encode, instruction = nearest_encoder(dtype, f32), f"cvt.rn.satfinite.{FORMATS[dtype].ptx_type}x2.f32 %0, %1, %2;"
    in_hardware = has_fp8(target)

    @script
    def pack_pair(low: f32, high: f32) -> u32:
        if in_hardware:
            pair = u16(0)
            asm(instruction, outputs=[pair], inputs=[high, low])
            return cast(pair, u32)
        return encode(low) | encode(high) << 8

    @script
    def pack_fp8(a: f32, b: f32, c: f32, d: f32) -> u32:
        return pick_bytes(pack_pair(a, b), pack_pair(c, d), u32(0x5410))

    return pack_fp8


def fp8_widener(dtype: str, target: Target) -> Function:
    """`widen(codes)` turns the two low bytes of a word into two float16 values, which is exact, NaN included."""
    is_half_a_float16, in_hardware = dtype == "float8_e5m2", has_fp8(target)

    @script
    def widen_fp8(codes: u32) -> u32:
        pair = pick_bytes(codes, u32(0), u32(0x1404))
        if not is_half_a_float16:
            if in_hardware:
                asm("cvt.rn.f16x2.e4m3x2 %0, %1;", outputs=[pair], inputs=[cast(codes, u16)])
            else:  # one bit lower, an e4m3 is the float16 of a 256th of its value
                sizes = pair >> 1 & u32(0x3F803F80)
                nans = sizes + u32(0x00800080) & u32(0x40004000)
                small = sizes | nans | pair & u32(0x80008000)
                factors = _TWICE_256  # the instruction takes no constant
                asm("mul.rn.f16x2 %0, %1, %2;", outputs=[pair], inputs=[small, factors])
        return pair

    return widen_fp8


class NearestFp8Elements:
    """As `Elements`. Loads are exact, and stores round as `nearest_encoder` does. `lanes` is 1, 4, 8 or 16."""

    def __init__(self, dtype: str, lanes: int, target: Target):
        pack, widen, to_float = fp8_packer(dtype, target), fp8_widener(dtype, target), WIDEN["float16"]
        unit = WORDS.get(lanes // 4)

        @script
        def load(values: ~f32, source: ~u8):
            if lanes == 1:
                values[0] = to_float(cast(widen(cast(source[0], u32)), u16))
            else:
                packed = register_tensor(u32, [lanes // 4])
                cast(packed, ~unit)[0] = cast(source, ~unit)[0]
                for i in unrolled(lanes // 2):
                    pair = widen(packed[i // 2] >> (i % 2 * 16))
                    values[2 * i], values[2 * i + 1] = to_float(cast(pair, u16)), to_float(cast(pair >> 16, u16))

        @script
        def store(place: ~u8, values: ~f32):
            if lanes == 1:
                place[0] = cast(pack(values[0], 0.0, 0.0, 0.0), u8)
            else:
                packed = register_tensor(u32, [lanes // 4])
                for i in unrolled(lanes // 4):
                    packed[i] = pack(values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3])
                cast(place, ~unit)[0] = cast(packed, ~unit)[0]

        self.item, self.pointer, self.load, self.store = u8, ~u8, load, store


class Fp8Elements:
    """As `Elements`, but `store(target, values, noise)` rounds stochastically. `lanes` is 1 or a multiple of 4."""

    def __init__(self, dtype: str, lanes: int):
        decode, encode, unit = decoder(dtype, f32), stochastic_encoder(dtype, f32), WORDS.get(lanes // 4)

        @script
        def load(values: ~f32, source: ~u8):
            if lanes == 1:
                values[0] = decode(cast(source[0], u32))
            else:
                packed = register_tensor(u32, [lanes // 4])
                cast(packed, ~unit)[0] = cast(source, ~unit)[0]
                for i in unrolled(lanes):
                    values[i] = decode(packed[i // 4] >> (i % 4 * 8))

        @script
        def store(target: ~u8, values: ~f32, noise: ~u32):
            if lanes == 1:
                target[0] = cast(encode(values[0], noise[0]), u8)
            else:
                packed = register_tensor(u32, [lanes // 4])
                for i in unrolled(lanes // 4):
                    packed[i] = u32(0)
                for i in unrolled(lanes):
                    packed[i // 4] = packed[i // 4] | encode(values[i], noise[i]) << (i % 4 * 8)
                cast(target, ~unit)[0] = cast(packed, ~unit)[0]

        self.item, self.pointer, self.load, self.store = u8, ~u8, load, store


def elements_of(dtype: str, lanes: int, target: Target) -> Elements | NearestFp8Elements:
    """For any dtype, the 8-bit floats included."""
    return NearestFp8Elements(dtype, lanes, target) if dtype in FORMATS else Elements(dtype, lanes)
