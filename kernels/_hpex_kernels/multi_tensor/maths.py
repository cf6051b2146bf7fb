"""What each rule computes, for a CUDA thread's scalars and the CPU's vectors alike.

A rule takes `s`, the row's scalars, and then one value from each column. It returns the new value of each written
column, and then one term for each measure. `s.once(...)` is worked out before the loop over elements.
"""

from typing import Any

from hidet.ir.expr import Expr
from hidet.lang import u32

from _hpex_kernels.lib.lanewise import from_bits, if_less, magnitude, maximum, sqrt, to_bits
from _hpex_kernels.lib.script import expm1

Scalars = Any
"""A `formula.Scalars`, whose attributes differ from rule to rule."""

_LARGEST_SCALE = 2.0**126  # whose reciprocal is still a normal number
_CLIP_EPS = 1e-6


def _moments(s: Scalars, m: Expr, v: Expr, g: Expr) -> tuple[Expr, Expr]:
    return s.beta1 * m + s.rest1 * g, s.beta2 * v + s.rest2 * g * g


def _bias_corrections(s: Scalars, t: Expr) -> tuple[Expr, Expr]:
    """1 - beta**t. A logarithm of minus infinity switches them off."""
    return s.once(-expm1(t * s.log_beta1)), s.once(-expm1(t * s.log_beta2))


def _decayed(s: Scalars, w: Expr) -> Expr:
    return w * s.once(1.0 - s.lr * s.weight_decay)


def adamw(s: Scalars, w: Expr, m: Expr, v: Expr, g: Expr):
    """Gaudi adds eps before the bias correction, where torch adds it after."""
    m, v = _moments(s, m, v, g)
    first, second = _bias_corrections(s, s.t)
    return _decayed(s, w) - s.once(s.lr * sqrt(second) / first) * m / (sqrt(v) + s.eps), m, v


def _unscaled(s: Scalars, m: Expr, v: Expr) -> tuple[Expr, Expr]:
    return m * s.once(1.0 / s.exp_avg_scale), v * s.once(1.0 / s.exp_avg_sq_scale)


def _new_scale(old: Expr, ceiling: Expr, peak: Expr) -> Expr:
    """The largest power of two that keeps the peak under the ceiling, or the old scale if there is none."""
    room = ceiling / peak
    power = from_bits(to_bits(if_less(_LARGEST_SCALE, room, _LARGEST_SCALE, room)) & u32(0x7F800000))
    return if_less(0.0, peak, if_less(0.0, power, power, old), old)


def moment_peaks(s: Scalars, m: Expr, v: Expr, g: Expr):
    return [magnitude(moment) for moment in _moments(s, *_unscaled(s, m, v), g)]


def scaled_adamw(s: Scalars, w: Expr, m: Expr, v: Expr, g: Expr):
    """Given the peaks. Other blocks still read the old scales, so `rescale` stores the new ones afterwards."""
    w, m, v = adamw(s, w, *_unscaled(s, m, v), g)
    first, second = map(s.once, rescale(s, s.exp_avg_scale, s.exp_avg_sq_scale))
    # A second moment that rounded to zero beside a first that did not would make the next step enormous.
    return w, m * first, if_less(0.0, v, maximum(v * second, s.broadcast(s.floor2)), v)


def rescale(s: Scalars, first: Expr, second: Expr):
    return _new_scale(first, s.ceiling1, s.given[0]), _new_scale(second, s.ceiling2, s.given[1])


def _torch_moments(s: Scalars, w: Expr, m: Expr, v: Expr, g: Expr) -> tuple[Expr, Expr]:
    return _moments(s, m, v, s.grad_sign * g + s.l2 * w)


def _torch_descent(s: Scalars, w: Expr, m: Expr, v: Expr) -> Expr:
    first, second = _bias_corrections(s, s.step + 1.0)
    return _decayed(s, w) - s.once(s.lr / first) * m / (sqrt(v) * s.once(1.0 / sqrt(second)) + s.eps)


def adam(s: Scalars, w: Expr, m: Expr, v: Expr, g: Expr):
    m, v = _torch_moments(s, w, m, v, g)
    return _torch_descent(s, w, m, v), m, v


def amsgrad(s: Scalars, w: Expr, m: Expr, v: Expr, most_v: Expr, g: Expr):
    m, v = _torch_moments(s, w, m, v, g)
    most_v = maximum(v, most_v)
    return _torch_descent(s, w, m, most_v), m, v, most_v


def sgd(s: Scalars, w: Expr, g: Expr):
    return [w - s.lr * (g + s.weight_decay * w)]


def sgd_momentum(s: Scalars, w: Expr, b: Expr, g: Expr):
    b = s.momentum * b + s.undamped * (g + s.weight_decay * w)
    return w - s.lr * b, b


def sgd_nesterov(s: Scalars, w: Expr, b: Expr, g: Expr):
    d = g + s.weight_decay * w
    b = s.momentum * b + s.undamped * d
    return w - s.lr * (d + s.momentum * b), b


def adagrad(s: Scalars, w: Expr, squares: Expr, g: Expr):
    d = g + s.weight_decay * w
    squares = squares + d * d
    return w - s.once(s.lr / (1.0 + (s.t - 1.0) * s.lr_decay)) * d / (sqrt(squares) + s.eps), squares


def _lamb_direction(s: Scalars, w: Expr, m: Expr, v: Expr, first: Expr, second: Expr) -> Expr:
    return m * s.once(1.0 / first) / (sqrt(v * s.once(1.0 / second)) + s.eps) + s.weight_decay * w


def lamb_moments(s: Scalars, m: Expr, v: Expr, w: Expr, g: Expr):
    """Given the sum of every gradient's squares."""
    norm = sqrt(s.given[0])
    m, v = _moments(s, m, v, g * s.once(if_less(s.max_grad_norm, norm, s.max_grad_norm / norm, 1.0)))
    u = _lamb_direction(s, w, m, v, *_bias_corrections(s, s.t))
    return m, v, w * w, u * u


def _if_both_positive(a: Expr, b: Expr, ratio: Expr) -> Expr:
    return if_less(0.0, a, if_less(0.0, b, ratio, 1.0), 1.0)


def _trusted_rate(s: Scalars, w_norm: Expr, u_norm: Expr) -> Expr:
    return s.once(s.lr * if_less(0.0, s.adapts, _if_both_positive(w_norm, u_norm, w_norm / u_norm), 1.0))


def lamb(s: Scalars, w: Expr, m: Expr, v: Expr):
    """Given what `lamb_moments` measured. Working out the direction again costs less than storing it."""
    return [w - _trusted_rate(s, *map(sqrt, s.given)) * _lamb_direction(s, w, m, v, *_bias_corrections(s, s.t))]


def lamb_divisor(s: Scalars, divisor: Expr):
    """Given the sum of every gradient's squares."""
    norm = sqrt(s.given[0])
    return [s.broadcast(s.once(if_less(s.max_grad_norm, norm, norm / s.max_grad_norm, 1.0)))]


def lamb_phase1(s: Scalars, m: Expr, v: Expr, old_u: Expr, w: Expr, g: Expr):
    """Given the gradients' divisor and the two bias corrections."""
    m, v = _moments(s, m, v, g * s.once(1.0 / s.given[0]))
    u = _lamb_direction(s, w, m, v, *s.given[1:])
    return m, v, u, w * w, u * u


def lamb_norms(s: Scalars, w_norm: Expr, u_norm: Expr):
    return [s.broadcast(s.once(sqrt(squares))) for squares in s.given]


def lamb_phase2(s: Scalars, w: Expr, u: Expr):
    """The learning rate comes negated."""
    return [w + _trusted_rate(s, s.weight_norm, s.adam_norm) * u]


def lars_squares(s: Scalars, w: Expr, g: Expr):
    return w * w, g * g


def lars(s: Scalars, g: Expr, w: Expr):
    w_norm, g_norm = map(sqrt, s.given)
    trust = _if_both_positive(w_norm, g_norm, s.eeta * w_norm / (g_norm + s.weight_decay * w_norm + s.eps))
    return [s.once(s.lr * trust) * (g + s.weight_decay * w)]


def lars_skipped(s: Scalars, g: Expr, w: Expr):
    return [s.lr * g]


def apply_momentum(s: Scalars, w: Expr, b: Expr, g: Expr):
    b = s.momentum * b + s.grad_sign * g
    return w + b, b


def apply_gradient(s: Scalars, w: Expr, g: Expr):
    return [w + g]


def squares(s: Scalars, g: Expr):
    return [g * g]


def total(s: Scalars, term: Expr):
    return [term]


def root(s: Scalars, norm: Expr):
    return [s.broadcast(s.once(sqrt(s.given[0])))]


def clip(s: Scalars, g: Expr):
    """Given the sum of every gradient's squares. The limit comes in the learning rate's place, being a tensor too."""
    factor = s.once(s.lr / (sqrt(s.given[0]) + _CLIP_EPS))
    s.skip_if(factor >= 1.0)  # not so for NaN, which spreads to every gradient as in torch
    return [g * factor]


def moving_average(s: Scalars, average: Expr, x: Expr):
    return [s.decay * average + s.rest * x]
