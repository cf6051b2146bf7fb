"""The exponential of a vector, as precise as its use needs."""

import math

from hidet.ir.func import Function
from hidet.lang import meta

from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.cpu.vector import maximum, splat, vec
from _hpex_kernels.lib.script import primitive, script

# Minimax polynomials for 2^f on [-1/2, 1/2], highest power first. Each is exactly 1 at 0.
_POLYNOMIALS = {
    2: (0.23986403, 0.702941795, 1.0),  # relative error 2e-3
    3: (0.0550089318, 0.24221096, 0.693282927, 1.0),  # 1e-4
    4: (0.00958285306, 0.0559064247, 0.240240986, 0.693124193, 1.0),  # 3e-6
    5: (0.00132647291, 0.00967151264, 0.0555073374, 0.240222421, 0.693146978, 1.0),  # 9e-8
}
FAST_DEGREE = 2
EXACT_DEGREE: dict[Dtype, int] = {"bfloat16": 3, "float16": 4, "float32": 5}
"""The lowest degree whose error vanishes in the rounding to each dtype."""

_LOG2_E = math.log2(math.e)
# Adding this rounds a small number to an integer, and leaves that integer's biased exponent in the low bits.
_ROUNDER = 1.5 * 2**23 + 127
_UNDERFLOW = -88.0  # gives the exponent bits 0, and so the result 0

_low_bits_to_exponent = primitive("low_bits_to_exponent", [vec], vec, "(vec)((words)a << 23)")


def exponential(degree: int) -> Function:
    """A function for e^x where x <= 0. It maps -inf and results below 2^-126 to 0, and NaN to NaN."""
    leading, *terms = _POLYNOMIALS[degree]

    @script
    def exp(x: vec) -> vec:
        clamped = maximum(splat(_UNDERFLOW), x)
        rounded = clamped * _LOG2_E + _ROUNDER
        fraction = clamped * _LOG2_E - (rounded - _ROUNDER)
        power = splat(leading)
        for term in meta.each(terms):
            power = power * fraction + term
        return power * _low_bits_to_exponent(rounded)

    return exp
