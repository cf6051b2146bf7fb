"""The gate, on a thread's scalars or on the CPU's vectors."""

import math
from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import meta

from _hpex_kernels.lib.lanewise import if_less, magnitude
from _hpex_kernels.lib.script import script
from _hpex_kernels.moe.problem import Activation

# erfc(z) is t * polynomial(t) * exp(-z^2) to within 1.5e-7, for t = 1 / (1 + p z): Abramowitz and Stegun, 7.1.26.
# These are for half of it at z = |x| / sqrt(2), which is the tail of the normal distribution.
_TAIL_STEP = 0.3275911 / math.sqrt(2)
_TAIL_TERMS = [term / 2 for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)]


def gate_function(
    activation: Activation, real: DataType, exp: Function, divide: Callable[..., Expr] = lambda a, b: a / b
) -> Function:
    """`gated(gate, up)` is `activation(gate) * up`. `exp` is given only arguments that are at most 0, or NaN."""
    leading, *terms = _TAIL_TERMS

    @script
    def relu(x: real) -> real:
        return if_less(x, 0.0, 0.0, x)

    @script
    def silu(x: real) -> real:
        small = exp(-magnitude(x))
        return divide(x * if_less(x, 0.0, small, 1.0), small + 1.0)

    @script
    def gelu(x: real) -> real:
        t = divide(1.0, magnitude(x) * _TAIL_STEP + 1.0)
        tail = t * leading
        for term in meta.each(terms):
            tail = (tail + term) * t
        tail *= exp(x * x * -0.5)
        return x * if_less(x, 0.0, tail, 1.0 - tail)

    activate = {"gelu": gelu, "relu": relu, "silu": silu}[activation]

    @script
    def gated(gate: real, up: real) -> real:
        return activate(gate) * up

    return gated
