"""A 16-bit float and its remainder: an int16 that counts what rounding left off, in 65,536ths of the last place.

Together they are as precise as a float32. As the remainder is relative, it does no harm beside a value that the user
has since replaced. In registers it lies unconverted, in the high half of a float's bits.
"""

from hidet.ir.expr import Expr
from hidet.ir.type import DataType
from hidet.lang import cast, f32, i32, register_tensor, u16, u32, void

from _hpex_kernels.lib.cpu import elements as cpu
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cuda import elements as cuda
from _hpex_kernels.lib.lanewise import from_bits, if_less, maximum, to_bits
from _hpex_kernels.lib.script import primitive, script, unrolled

_MANTISSA_BITS = {"bfloat16": 7, "float16": 10}
_EXPONENT_FIELD, _SIGN_OF_HALF, _HALF_WIDTH = u32(0x7F800000), u32(0x8000), u32(16)
_SMALLEST_NORMAL_HALF, _LARGEST_POWER = 2.0**-14, 2.0**100  # the second keeps infinity out of the products
_WHOLE = 1.5 * 2.0**23  # a sum with this is rounded to a whole number, which its lowest bits then hold
_WHOLE_BITS = u32(0x4B400000)


def _power_below(dtype: str, value: Expr) -> Expr:
    power = from_bits(to_bits(value) & _EXPONENT_FIELD)
    power = if_less(power, _LARGEST_POWER, power, _LARGEST_POWER)
    return maximum(power, _SMALLEST_NORMAL_HALF) if dtype == "float16" else power


def _reciprocal(power: Expr) -> Expr:
    return from_bits(u32(0x7F000000) - to_bits(power))


def joined(dtype: str, value: Expr, remainder: Expr) -> Expr:
    count = from_bits(to_bits(remainder) >> _HALF_WIDTH ^ _SIGN_OF_HALF | _WHOLE_BITS) - (_WHOLE + 32768.0)
    return value + count * 2.0 ** -(_MANTISSA_BITS[dtype] + 16) * _power_below(dtype, value)


def splitter(dtype: str, real: DataType):
    """`split(value, remainder)` rounds a value in place, to nearest even, and writes its remainder."""
    lift, counts_in_power = _WHOLE / 2 ** _MANTISSA_BITS[dtype], 2.0 ** (_MANTISSA_BITS[dtype] + 16)

    @script
    def split(value: ~real, remainder: ~real):
        offset = _power_below(dtype, value[0]) * lift
        nearest = value[0] + offset - offset
        count = (value[0] - nearest) * _reciprocal(_power_below(dtype, nearest)) * counts_in_power
        remainder[0] = from_bits(to_bits(if_less(count, 32767.0, count, 32767.0) + _WHOLE) << _HALF_WIDTH)
        value[0] = nearest

    return split


_store_high_halves = primitive(
    "store_high_halves",
    [~u16, vec],
    void,
    "(void)(*(halves *)a = gather_high_halves((words)b))",
    avx512="(void)(*(halves *)a = vpmovdw((words)b >> 16))",
)


class CpuRemainders(cpu.Elements):
    """They load as bfloat16 does, but a store must keep bits that would be a NaN's."""

    def __init__(self, dtype: str, lanes: int):
        super().__init__("bfloat16", lanes)

        @script
        def store(target: ~u16, values: vec, count: i32):
            if count >= lanes:
                _store_high_halves(target, values)
            else:
                padded = register_tensor(u16, [lanes])
                _store_high_halves(padded, values)
                for i in range(count):
                    target[i] = padded[i]

        self.store = store


class CudaRemainders(cuda.Elements):
    def __init__(self, dtype: str, lanes: int):
        super().__init__("bfloat16", lanes)
        unit = cuda.WORDS.get(lanes // 2)

        @script
        def store(target: ~u16, values: ~f32):
            if lanes == 1:
                target[0] = cast(to_bits(values[0]) >> _HALF_WIDTH, u16)
            else:
                words = register_tensor(u32, [lanes // 2])
                for i in unrolled(lanes // 2):
                    words[i] = to_bits(values[2 * i]) >> _HALF_WIDTH | to_bits(values[2 * i + 1])
                cast(target, ~unit)[0] = cast(words, ~unit)[0]

        self.store = store
