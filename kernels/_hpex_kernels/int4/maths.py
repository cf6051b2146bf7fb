"""For a thread's scalars or the CPU's vectors.

Four bits become a float with no conversion: put at the bottom of 2^23's mantissa, they are added to it. Flipping the
top one first adds 8 to a two's complement value. The sum is "biased", and differences of such sums are exact.
"""

from hidet.ir.expr import Expr
from hidet.lang import f32, u32

from _hpex_kernels.int4.schedule import Problem
from _hpex_kernels.lib.lanewise import from_bits

_BITS_OF_BIAS = 0x4B000000


def bias(problem: Problem) -> Expr:
    return f32(2.0**23 + 8 * problem.signed)


def biased(problem: Problem, bits: Expr) -> Expr:
    """Of the lowest four bits."""
    return from_bits((bits & u32(15)) ^ u32(_BITS_OF_BIAS + 8 * problem.signed))


def dequantized(problem: Problem, bits: Expr, zero_point: Expr, scale: Expr) -> Expr:
    """A packed zero point comes biased, and an absent one is ignored."""
    if problem.zero_point is None:
        return (biased(problem, bits) - bias(problem)) * scale
    if problem.zero_point == "packed":
        return (biased(problem, bits) - zero_point) * scale
    return (biased(problem, bits) - bias(problem) - zero_point) * scale
