"""Moving values of each dtype between memory and float32 registers, up to 16 bytes at a time."""

from hidet.ir.dtypes.vector import VectorType
from hidet.lang import asm, cast, f32, register_tensor, u16, u32

from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.script import primitive, script, unrolled

as_float = primitive("as_float", [u32], f32, "__uint_as_float(a)")

WORDS = {1: u32, 2: VectorType(u32, 2), 4: VectorType(u32, 4)}
"""The type that moves so many 32-bit words in one instruction."""
four_zeros = primitive("four_zeros", [], WORDS[4], "uint4{}")


@script
def _widen_f16(bits: u16) -> f32:
    value = 0.0
    asm("cvt.f32.f16 %0, %1;", outputs=[value], inputs=[bits])
    return value


@script
def _widen_bf16(bits: u16) -> f32:
    return as_float(cast(bits, u32) << 16)


def _packer(ptx_type: str):
    instruction = f"cvt.rn.{ptx_type}x2.f32 %0, %1, %2;"

    @script
    def pack(low: f32, high: f32) -> u32:
        word = u32(0)
        asm(instruction, outputs=[word], inputs=[high, low])
        return word

    return pack


PTX_TYPE: dict[Dtype, str] = {"float32": "f32", "float16": "f16", "bfloat16": "bf16"}
WIDEN = {"float16": _widen_f16, "bfloat16": _widen_bf16}
PACK = {"float16": _packer("f16"), "bfloat16": _packer("bf16")}
"""Rounds two floats to nearest even, into the low and the high half of a word."""


class Elements:
    """Access to memory of one dtype, `lanes` values at a time. Addresses must be aligned to that many values.

    `load(values, source)` and `store(target, values)` take `values` as a pointer to float32 registers.
    """

    def __init__(self, dtype: Dtype, lanes: int):
        self.item = f32 if dtype == "float32" else u16
        self.pointer = ~self.item
        if dtype == "float32":
            self.load = self.store = _float_mover(lanes)
        else:
            self.load, self.store = _half_loader(dtype, lanes), _half_storer(dtype, lanes)


def _float_mover(lanes: int):
    words = min(lanes, 4)
    unit = WORDS[words] if words > 1 else f32

    @script
    def move(target: ~f32, source: ~f32):
        for i in unrolled(lanes // words):
            cast(target, ~unit)[i] = cast(source, ~unit)[i]

    return move


def _half_loader(dtype: Dtype, lanes: int):
    widen, unit = WIDEN[dtype], WORDS.get(lanes // 2)

    @script
    def load(values: ~f32, source: ~u16):
        if lanes == 1:
            values[0] = widen(source[0])
        else:
            words = register_tensor(u32, [lanes // 2])
            cast(words, ~unit)[0] = cast(source, ~unit)[0]
            for i in unrolled(lanes // 2):
                values[2 * i] = widen(cast(words[i], u16))
                values[2 * i + 1] = widen(cast(words[i] >> 16, u16))

    return load


def _half_storer(dtype: Dtype, lanes: int):
    pack, unit = PACK[dtype], WORDS.get(lanes // 2)

    @script
    def store(target: ~u16, values: ~f32):
        if lanes == 1:
            target[0] = cast(pack(values[0], 0.0), u16)
        else:
            words = register_tensor(u32, [lanes // 2])
            for i in unrolled(lanes // 2):
                words[i] = pack(values[2 * i], values[2 * i + 1])
            cast(target, ~unit)[0] = cast(words, ~unit)[0]

    return store
