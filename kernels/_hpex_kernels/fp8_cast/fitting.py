"""Whether a scale fits the amax that a cast has just measured, and which one does."""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, u8, u32

from _hpex_kernels.fp8_cast.maths import scale_rounder
from _hpex_kernels.fp8_cast.schedule import LARGEST_EXPONENT, RANGES, UNMEASURED, Copy, Problem
from _hpex_kernels.lib.lanewise import from_bits, magnitude, maximum, to_bits
from _hpex_kernels.lib.script import larger, script, smaller

_FRACTION_BITS, _BIAS, _SMALLEST_NORMAL = 23, 127, 2.0**-126


def finite_or_nan(value: Expr) -> Expr:
    """An infinity would saturate, and so pass for a number."""
    return value - (value - value)


def larger_finite_size(size: Expr, value: Expr) -> Expr:
    """For a value that is finite or NaN."""
    return maximum(size, magnitude(value))


def _fitter(copy: Copy) -> Function:
    target, most, slack = RANGES[copy.dtype]

    @script
    def fitted(scale: f32, amax: f32, margin: i64) -> f32:
        # As integers, the fractions borrow from the exponents just when they should.
        difference = cast(to_bits(target), i32) - cast(to_bits(maximum(amax, _SMALLEST_NORMAL)), i32)
        exponent = (difference >> _FRACTION_BITS) - cast(margin, i32)
        exponent = larger(smaller(exponent, i32(LARGEST_EXPONENT)), i32(-LARGEST_EXPONENT))
        best = from_bits(cast(exponent + _BIAS, u32) << _FRACTION_BITS)
        if amax == 0.0 or (scale != UNMEASURED and amax * scale <= most and scale * slack >= best):
            return scale
        return best

    return fitted


class Scales:
    """A stage takes `tensors: Tensors`, which has each copy and its given scale, and keeps the scales in `factors`."""

    def __init__(self, problem: Problem):
        count, rounded = len(problem.copies), scale_rounder(problem.input == "bfloat16", f32)
        fitted = [_fitter(copy) for copy in problem.copies]
        self.Tensors = meta.types([~u8, ~f32] * count)

        @script
        def read(factors: ~f32, tensors: self.Tensors):
            for n in meta.range(count):
                factors[n] = rounded(tensors[2 * n + 1][0])

        @script
        def fit(factors: ~f32, amax: f32, margin: i64) -> bool:
            """Returns whether any changed."""
            changes = 0
            for n in meta.range(count):
                scale = fitted[n](factors[n], amax, margin)
                if scale != factors[n]:
                    changes += 1
                factors[n] = scale
            return changes > 0

        @script
        def report(inverses: ~f32, factors: ~f32):
            for n in meta.range(count):
                inverses[n] = 1.0 / factors[n]

        self.read, self.fit, self.report = read, fit, report

    @staticmethod
    def copy(number: int, tensors: Sequence[Expr]) -> Expr:
        return tensors[2 * number]
