"""A row's loss and gradient, on a thread's scalars or on the CPU's vectors.

Every kind of target gives each class a mass. The loss is the sum of mass * (logsumexp - logit), and a logit's gradient
is its softmax times the whole mass, less its own. Each class has a spread mass, from smoothing or from probabilities,
and a label adds its own mass to one of them.
"""

import math
from collections.abc import Callable

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, f32, i32, i64, meta, u32

from _hpex_kernels.cross_entropy.schedule import EXPONENTIALS, LOSS, MASS, MEAN, SHARE, STATISTICS, TOP, Problem
from _hpex_kernels.lib.lanewise import from_bits, if_less, magnitude, maximum, to_bits
from _hpex_kernels.lib.script import log, script, unrolled

Function1 = Callable[[Expr], Expr]

Squashing = meta.types([f32, f32])
"""The scale and the soft cap."""

GAP = LOSS
"""A summary of some logits is laid out as a row's statistics. Until it is finished, it has the sum of
mass * (top - logit) in the loss's place, which stays accurate however large the logits are."""

# A minimax polynomial in u^2 for (tanh(u) - u) / u^3, highest power first. Its relative error in tanh is 5e-9.
_TANH_TERMS = -0.00570490893, 0.0206390206, -0.0537396957, 0.13331442, -0.333332819
_NEAR_ZERO = 0.625  # below it, the formula with an exponential cancels


def logit_function(problem: Problem, kind: DataType, exp: Function1, product: Callable[[Expr, Expr], Expr]) -> Function:
    """`logit(x, *squashing)`. `product` must round: fused with the subtraction of the top, it could exceed that."""
    highest, second, *terms = _TANH_TERMS

    @script
    def tanh(u: kind) -> kind:
        size, square = magnitude(u), u * u
        series = square * highest + second
        for term in meta.each(terms):
            series = series * square + term
        decay = exp(size * -2.0)
        unsigned = if_less(size, _NEAR_ZERO, series * square * size + size, 1.0 - (decay + decay) / (decay + 1.0))
        return from_bits(to_bits(unsigned) | to_bits(u) & u32(0x80000000))

    @script
    def logit(x: kind, scale: f32, softcap: f32) -> kind:
        if problem.capped:
            return product(tanh(x * (scale / softcap)), softcap)
        return product(x, scale)

    return logit


def through_cap(problem: Problem, gradient: Expr, logit: Expr, softcap: Expr) -> Expr:
    """Times 1 - tanh^2, which is exactly 0 at the cap."""
    if not problem.capped:
        return gradient
    return gradient * ((softcap - logit) * (1.0 / softcap)) * ((softcap + logit) * (1.0 / softcap))


def is_class(label: Expr, width: Expr) -> Expr:
    return if_then_else(label < 0, False, label < width)


@script
def label_weight(label: i64, width: i64, weight: ~f32, weighted: i64) -> f32:
    """NaN for a label that is no class, which so reaches the row's loss and gradient."""
    if not is_class(label, width):
        return math.nan
    if weighted != 0:
        return weight[label]
    return 1.0


@script
def clear(summary: ~f32):
    for i in unrolled(STATISTICS):
        summary[i] = 0.0
    summary[TOP] = f32.min_value  # finite, so that a run of -inf adds 0 and not NaN


def top_raiser(problem: Problem, exp: Function1) -> Function:
    @script
    def raise_top(summary: ~f32, candidate: f32):
        """Passes over a NaN, which reaches the row through the exponentials."""
        rise = maximum(summary[TOP], candidate) - summary[TOP]
        summary[TOP] = maximum(summary[TOP], candidate)
        summary[EXPONENTIALS] *= exp(-rise)
        if problem.is_spread:
            summary[GAP] += summary[MASS] * rise

    return raise_top


def finisher(problem: Problem) -> Function:
    @script
    def finish(summary: ~f32, label_logit: f32, share: f32, label_mass: f32):
        """Turns the summary of a whole row into its statistics."""
        log_sum = log(summary[EXPONENTIALS])
        if problem.is_spread:
            summary[LOSS] = summary[GAP] + summary[MASS] * log_sum
        if not problem.probabilities:
            summary[LOSS] += label_mass * (summary[TOP] - label_logit + log_sum)
            summary[MASS] += label_mass
        summary[SHARE] = share

    return finish


@script
def keep(statistics: ~f32, summary: ~f32, row: i32, rows: i64, is_ignored: bool):
    for i in unrolled(STATISTICS):
        statistics[rows * cast(i, i64) + row] = if_then_else(is_ignored, 0.0, summary[i])


@script
def recall(summary: ~f32, statistics: ~f32, row: i32, rows: i64):
    for i in unrolled(STATISTICS):
        summary[i] = statistics[rows * cast(i, i64) + row]


def incoming_function(problem: Problem) -> Function:
    @script
    def incoming(grad: ~f32, grad_stride: i64, divisor: ~f32, reduction: i64, row: i32) -> f32:
        """The gradient of a row's loss. In place, the divisor is not known yet."""
        if not problem.measures:
            if reduction == MEAN:
                return grad[0] / divisor[0]
        return grad[grad_stride * row]

    return incoming


def reduced(total: Expr, divisor: Expr, reduction: Expr) -> Expr:
    return if_then_else(reduction == MEAN, total / divisor, total)
