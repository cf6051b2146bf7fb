"""The gate, on a thread's scalars or on the CPU's vectors."""

import math
from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import f32, meta, register_tensor

from _hpex_kernels.lib.lanewise import if_less, magnitude
from _hpex_kernels.lib.script import script
from _hpex_kernels.moe.problem import Activation

# erfc(z) is t * polynomial(t) * exp(-z^2) to within 1.5e-7, for t = 1 / (1 + p z): Abramowitz and Stegun, 7.1.26.
# These are for half of it at z = |x| / sqrt(2), which is the tail of the normal distribution.
_TAIL_STEP = 0.3275911 / math.sqrt(2)
_TAIL_TERMS = [term / 2 for term in (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)]
_TANH_SCALE, _TANH_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715  # (1 + tanh(z)) / 2 is the sigmoid of 2 z
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)


def _activator(activation: Activation, real: DataType, exp: Function, divide: Callable[..., Expr]) -> Function:
    """`activate(slope, x, alpha)` also gives the derivative, which the compiler drops where nothing reads it."""
    leading, *terms = _TAIL_TERMS

    @script
    def relu(slope: ~real, x: real, alpha: f32) -> real:
        slope[0] = if_less(0.0, x, 1.0, 0.0)
        return if_less(x, 0.0, 0.0, x)

    @script
    def times_sigmoid(slope: ~real, x: real, z: real, rate: real) -> real:
        """`x * sigmoid(z)`, where `rate` is x times the derivative of z."""
        small = exp(-magnitude(z))
        upper = divide(1.0, small + 1.0)
        sigmoid = if_less(z, 0.0, small * upper, upper)
        slope[0] = sigmoid + rate * (small * upper * upper)
        return x * sigmoid

    @script
    def silu(slope: ~real, x: real, alpha: f32) -> real:
        return times_sigmoid(slope, x, x, x)

    @script
    def scaled_silu(slope: ~real, x: real, alpha: f32) -> real:
        return times_sigmoid(slope, x, x * alpha, x * alpha)

    @script
    def gelu_tanh(slope: ~real, x: real, alpha: f32) -> real:
        linear, bend = x * _TANH_SCALE, x * x * _TANH_CUBIC
        return times_sigmoid(slope, x, linear * (bend + 1.0), linear * (bend * 3.0 + 1.0))

    @script
    def gelu(slope: ~real, x: real, alpha: f32) -> real:
        t, bell = divide(1.0, magnitude(x) * _TAIL_STEP + 1.0), exp(x * x * -0.5)
        tail = t * leading
        for term in meta.each(terms):
            tail = (tail + term) * t
        tail *= bell
        below = if_less(x, 0.0, tail, 1.0 - tail)
        slope[0] = below + x * bell * _NORMAL_PEAK
        return x * below

    return {"gelu": gelu, "relu": relu, "silu": silu, "gelu_tanh": gelu_tanh, "clamped_swiglu": scaled_silu}[activation]


class Gate:
    """`value(gate, up, alpha, limit)` is the gated value. `with_slopes(slopes, ...)` adds its two derivatives.

    `exp` is given only arguments that are at most 0, or NaN.
    """

    def __init__(
        self, activation: Activation, real: DataType, exp: Function, divide: Callable[..., Expr] = lambda a, b: a / b
    ):
        activate, clamps = _activator(activation, real, exp, divide), activation == "clamped_swiglu"

        @script
        def with_slopes(slopes: ~real, gate: real, up: real, alpha: f32, limit: f32) -> real:
            held, factor = gate, up
            if clamps:
                held = if_less(limit, gate, limit, gate)
                factor = if_less(limit, up, limit, if_less(up, -limit, -limit, up)) + 1.0
            activated = activate(slopes, held, alpha)
            slopes[0], slopes[1] = slopes[0] * factor, activated
            if clamps:
                slopes[0] = if_less(limit, gate, 0.0, slopes[0])
                slopes[1] = if_less(limit, magnitude(up), 0.0, slopes[1])
            return activated * factor

        @script
        def value(gate: real, up: real, alpha: f32, limit: f32) -> real:
            unused = register_tensor(real, [2])
            return with_slopes(unused, gate, up, alpha, limit)

        self.value, self.with_slopes = value, with_slopes
