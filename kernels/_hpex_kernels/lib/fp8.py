"""Converting between float32 and the 8-bit floats, bit by bit: sm_80 and the CPU have no instruction for it."""

import math
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import u32

from _hpex_kernels.lib.lanewise import (
    WORD_OF,
    from_bits,
    if_less,
    magnitude,
    maximum,
    to_bits,
    word_if_less,
    word_if_nan,
)
from _hpex_kernels.lib.script import script

_SIGN, _NAN = u32(0x80), u32(0x7F)
_EXPONENT_FIELD = u32(0x7F800000)


class Format(NamedTuple):
    mantissa_bits: int
    bias: int
    largest: float
    ptx_type: str

    @property
    def dropped_bits(self) -> int:
        """How much shorter the mantissa is than float32's."""
        return 23 - self.mantissa_bits

    @property
    def smallest_normal(self) -> float:
        return 2.0 ** (1 - self.bias)

    @property
    def rebias(self) -> int:
        """What float32's bits hold beyond this format's, for the same normal number."""
        return (127 - self.bias) << 23


FORMATS = {"float8_e4m3fn": Format(3, 7, 448.0, "e4m3"), "float8_e5m2": Format(2, 15, 57344.0, "e5m2")}

# A subnormal's bits are those of the number `smallest_normal` above it, less one step of the exponent. Going by way of
# that number also keeps float32's own subnormals, which are slow on a CPU, out of the arithmetic.


def decoder(dtype: str, real: DataType) -> Function:
    """`decode(code)`, which is exact. The code is the low byte of a word."""
    form, word = FORMATS[dtype], WORD_OF[real]
    dropped, rebias, smallest = u32(form.dropped_bits), u32(form.rebias), form.smallest_normal
    past_largest = form.largest + 1.0

    @script
    def decode(code: word) -> real:
        bits = ((code & _NAN) << dropped) + rebias
        size = from_bits(bits)
        size = if_less(size, smallest, size + size - smallest, size)
        size = if_less(size, past_largest, size, from_bits(bits | _EXPONENT_FIELD))  # infinity or NaN
        return from_bits(to_bits(size) | (code & _SIGN) << u32(24))

    return decode


def _with_sign(code: Expr, value: Expr) -> Expr:
    return code | (to_bits(value) >> u32(24) & _SIGN)


def _unless_nan(value: Expr, code: Expr) -> Expr:
    return word_if_nan(value, _NAN, code)


def nearest_encoder(dtype: str, real: DataType) -> Function:
    """`encode(value)` rounds to nearest even, with the bits of PTX's `cvt.rn.satfinite`.

    What is too large saturates, infinity too, and every NaN becomes 0x7F. The rest of the word is zero.
    """
    form, word = FORMATS[dtype], WORD_OF[real]
    dropped, lift, smallest, largest = (
        u32(form.dropped_bits),
        2.0**form.dropped_bits,
        form.smallest_normal,
        form.largest,
    )
    lowest_exponent = u32((form.rebias + (1 << 23)) >> form.dropped_bits)

    @script
    def encode(value: real) -> word:
        size = magnitude(value)
        held = if_less(size, largest, size, largest)
        power = maximum(from_bits(to_bits(held) & _EXPONENT_FIELD), smallest)
        # The last place of this sum is one step of the format, so the addition rounds, and the mantissa counts steps.
        steps = to_bits(power * lift + held) & u32(0xFF)
        return _unless_nan(value, _with_sign((to_bits(power) >> dropped) - lowest_exponent + steps, value))

    return encode


def stochastic_encoder(dtype: str, real: DataType, saturates_infinity: bool = False) -> Function:
    """`encode(value, noise)` rounds up or down so that, over random words of noise, the mean is the value.

    A finite value saturates, and any other becomes NaN. With `saturates_infinity`, both are as in `nearest_encoder`.
    """
    form, word = FORMATS[dtype], WORD_OF[real]
    dropped, unused_noise = u32(form.dropped_bits), u32(32 - form.dropped_bits)
    rebias, exponent_step, smallest, largest = u32(form.rebias), u32(1 << 23), form.smallest_normal, form.largest

    @script
    def encode(value: real, noise: word) -> word:
        size = magnitude(value)
        held = if_less(size, largest, size, largest)
        bits = word_if_less(held, smallest, to_bits(held + smallest) - exponent_step, to_bits(held)) - rebias
        code = (bits + (noise >> unused_noise)) >> dropped
        if saturates_infinity:
            return _unless_nan(value, _with_sign(code, value))
        return _with_sign(word_if_less(size, math.inf, code, _NAN), value)

    return encode
