"""The tanh of a soft cap, for a thread's scalars or the CPU's vectors.

The cap multiplies its error, and an exponential comes next. So it is precise relative to its result, even near 0.
"""

from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import meta, u32

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.lanewise import from_bits, if_less, magnitude, to_bits
from _hpex_kernels.lib.script import script

# Below a limit, tanh(x) = x + x^3 P(x^2). Each has that limit, and then P from its highest power.
_FLOAT32_SERIES = 0.625, -5.70498872745e-3, 2.06390887954e-2, -5.37397155531e-2, 1.33314422036e-1, -3.33332819422e-1
_SHORT_SERIES = 0.125, 2 / 15, -1 / 3


def hyperbolic_tangent(problem: Problem, real: DataType, exp: Function, divide: Callable[..., Expr]) -> Function:
    """`exp` is given only arguments that are not positive."""
    limit, leading, second, *terms = _FLOAT32_SERIES if problem.dtype == "float32" else _SHORT_SERIES

    @script
    def tanh(x: real) -> real:
        square, size = x * x, magnitude(x)
        series = square * leading + second
        for term in meta.each(terms):
            series = series * square + term
        tail = exp(size * -2.0)
        far = 1.0 - divide(tail + tail, tail + 1.0)
        return if_less(size, limit, series * square * x + x, from_bits(to_bits(far) | to_bits(x) & u32(1 << 31)))

    return tanh
