"""The activations and their gradients, on a thread's scalars or on the CPU's vectors.

Each smooth one is x * P(x), where P rises from 0 to 1. P comes from its lower tail, which so keeps its relative
accuracy where `1 + erf` or `1 + tanh` would cancel.
"""

import math
from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import meta, register_tensor

from _hpex_kernels.activation.schedule import Problem
from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.lanewise import from_bits, if_less, magnitude, to_bits, word_if_nan
from _hpex_kernels.lib.script import script

Reciprocal = Callable[[Expr], Expr]

# The normal distribution has exp(-x^2 / 2) * t * polynomial(t) beyond x, for t = 1 / (1 + step * x). These are the
# step and the minimax polynomial up to x = 13.5, highest power first, with an error that each dtype's rounding hides.
_NORMAL_TAILS: dict[Dtype, tuple[float, tuple[float, ...]]] = {
    "bfloat16": (0.3, (0.208866904, 0.0355522444, 0.137494428, 0.118202467)),  # relative error 2e-4
    "float16": (0.305, (-0.0764256674, 0.200227887, -0.00235672861, 0.139685701, 0.116884524, 0.121986379)),  # 5e-6
    "float32": (  # 1e-7
        0.305,
        (0.0366994341, -0.152989137, 0.185717772, -0.0379768572, 0.12102111, 0.103421283, 0.122466697, 0.121639745),
    ),
}
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)

# P is the sigmoid of a * x + b * x^3. For GELU's approximation, (1 + tanh(z)) / 2 is the sigmoid of 2 z.
_TANH_SCALE = 2 * math.sqrt(2 / math.pi)
_SIGMOIDS = {"silu": (1.0, 0.0), "quick_gelu": (1.702, 0.0), "gelu_tanh": (_TANH_SCALE, _TANH_SCALE * 0.044715)}


def _normal(dtype: Dtype, real: DataType, exp: Function, reciprocal: Reciprocal) -> Function:
    step, (leading, *terms) = _NORMAL_TAILS[dtype]

    @script
    def normal(x: real, share: ~real, density: ~real):
        t = reciprocal(magnitude(x) * step + 1.0)
        polynomial = t * leading + terms[0]
        for term in meta.each(terms[1:]):
            polynomial = polynomial * t + term
        bell = exp(x * x * -0.5)
        tail = polynomial * (t * bell)
        share[0], density[0] = if_less(x, 0.0, tail, 1.0 - tail), bell * _NORMAL_PEAK

    return normal


def _sigmoid(a: float, b: float, real: DataType, exp: Function, reciprocal: Reciprocal) -> Function:
    def argument(x: Expr) -> Expr:
        return x * (x * x * b + a) if b else x * a

    def slope(x: Expr) -> Expr:
        return x * x * (3 * b) + a if b else a

    @script
    def sigmoid(x: real, share: ~real, density: ~real):
        small = exp(-magnitude(argument(x)))
        upper = reciprocal(small + 1.0)
        lower = small * upper
        share[0], density[0] = if_less(x, 0.0, lower, upper), lower * upper * slope(x)

    return sigmoid


def _smooth(distribution: Function, real: DataType) -> Function:
    @script
    def smooth(x: real, grad: real, results: ~real):
        share, density = register_tensor(real, [1]), register_tensor(real, [1])
        distribution(x, share, density)
        results[0], results[1] = x * share[0], grad * (x * density[0] + share[0])

    return smooth


def _rectifier(is_squared: bool, real: DataType) -> Function:
    @script
    def rectify(x: real, grad: real, results: ~real):
        results[0] = if_less(x, 0.0, 0.0, x)
        if is_squared:
            results[0], grad = results[0] * results[0], grad * (x + x)
        # As in torch, a NaN lets the gradient through, and 0 stops even an infinite one.
        results[1] = from_bits(word_if_nan(x, to_bits(grad), to_bits(if_less(0.0, x, grad, 0.0))))

    return rectify


def element_function(problem: Problem, real: DataType, exp: Function, reciprocal: Reciprocal) -> Function:
    """`compute(x, up, grad, results)` gives the result, or going backward the gradients of x and of up.

    It ignores the operands that the problem lacks. `exp` is given only arguments that are at most 0, or NaN.
    """
    # This gives the activation and the gradient of x. The compiler drops whichever is unused.
    if problem.kind in _SIGMOIDS:
        activate = _smooth(_sigmoid(*_SIGMOIDS[problem.kind], real, exp, reciprocal), real)
    elif problem.kind == "gelu":
        activate = _smooth(_normal(problem.dtype, real, exp, reciprocal), real)
    else:
        activate = _rectifier(problem.kind == "relu2", real)
    is_gated = problem.up != "none"

    @script
    def compute(x: real, up: real, grad: real, results: ~real):
        both = register_tensor(real, [2])
        if is_gated:
            activate(x, grad * up, both)
        else:
            activate(x, grad, both)
        if problem.backward:
            results[0], results[1] = both[1], grad * both[0]
        elif is_gated:
            results[0] = both[0] * up
        else:
            results[0] = both[0]

    return compute
