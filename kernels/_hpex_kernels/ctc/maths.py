"""CTC's arithmetic, on a thread's floats or on the CPU's vectors.

A probability is two floats: a fraction near 1, and a whole exponent of 2 that is -inf for zero. That has the range of
a logarithm, but a sum needs no exp or log, and keeps its 24 bits however small the probability has become.
"""

import math
from collections.abc import Callable

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.type import DataType
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u32

from _hpex_kernels.ctc.schedule import MEAN, Call
from _hpex_kernels.lib.lanewise import from_bits, if_less, maximum, to_bits
from _hpex_kernels.lib.script import larger, log, script

FRACTION, EXPONENT = 0, 1
Scalars = meta.types([i64] * len(Call._fields))

_LN_2, _LOG2_E = math.log(2), math.log2(math.e)
_ROUNDER = 1.5 * 2**23  # adding it rounds a number to an integer, which is left in the low bits
_BIASED = 2.0**23 + 127  # less this, the float 2^23 with an exponent field in its low bits is that exponent
_LEAST_ROUNDED = -(2.0**21)
_LOWEST = f32.min_value
_NEGLIGIBLE = -64.0  # as an exponent; flooring there keeps products clear of the slow subnormal numbers


def _power_of_two(exponent: Expr) -> Expr:
    """NaN, which is the gap between two zeros, counts as negligible."""
    return from_bits(to_bits(maximum(_NEGLIGIBLE, exponent) + (_ROUNDER + 127)) << u32(23))


class Probabilities:
    """Functions on pointers to two `real`s. NaN travels in the fraction."""

    def __init__(self, real: DataType, exp: Callable[[Expr], Expr]):
        @script
        def from_log(result: ~real, log: real):
            # Below the limit a float has no digits left for a fraction, and -inf would make it NaN.
            limited = if_less(log, _LEAST_ROUNDED, _LEAST_ROUNDED, log)
            whole = limited * _LOG2_E + _ROUNDER - _ROUNDER
            result[FRACTION] = exp(limited - whole * _LN_2)
            result[EXPONENT] = if_less(log, _LEAST_ROUNDED, log * _LOG2_E, whole)

        @script
        def add(result: ~real, a: ~real, b: ~real):
            top = maximum(a[EXPONENT], b[EXPONENT])
            of_a, of_b = _power_of_two(a[EXPONENT] - top), _power_of_two(b[EXPONENT] - top)
            result[FRACTION] = a[FRACTION] * of_a + b[FRACTION] * of_b
            result[EXPONENT] = top

        @script
        def multiply(result: ~real, a: ~real, b: ~real):
            """Brings the fraction back between 1 and 2."""
            product = a[FRACTION] * b[FRACTION]
            field = to_bits(product) & u32(0x7F800000)
            carry = from_bits(field >> u32(23) | u32(0x4B000000)) - _BIASED
            result[FRACTION] = product * from_bits(u32(0x7F000000) - field)
            result[EXPONENT] = a[EXPONENT] + b[EXPONENT] + carry

        @script
        def advance(blank: ~real, label: ~real, arriving: ~real, previous: ~real, leap: real, logs: ~real):
            """Takes a pair through a frame, given the `previous` pair's label and the `logs` of its two classes.

            `leap` is 0 if an alignment may pass the blank by, and -inf between equal labels. `arriving` gets the
            probability of entering the label, before this frame's is multiplied in.
            """
            entering, emitted = register_tensor(real, [2]), register_tensor(real, [2])
            add(entering, blank, previous)
            from_the_left = register_tensor(real, [2])
            for part in meta.range(2):
                from_the_left[part] = if_less(leap, 0.0, blank[part], entering[part])
            add(arriving, label, from_the_left)
            from_log(emitted, logs[0])
            multiply(blank, entering, emitted)
            from_log(emitted, logs[1])
            multiply(label, arriving, emitted)

        @script
        def share(there: ~real, onward: ~real, inverse: ~f32) -> real:
            """Of all alignments, those through one state. `inverse` is 1 over the likelihood."""
            exponent = there[EXPONENT] + onward[EXPONENT] + inverse[EXPONENT]
            # Exponents are rounded once a loss is in the millions, and then might sum to anything.
            scale = _power_of_two(if_less(2.0, exponent, 2.0, exponent))
            return there[FRACTION] * onward[FRACTION] * inverse[FRACTION] * scale

        self.add, self.advance, self.share = add, advance, share


@script
def assign(probability: ~f32, fraction: f32, exponent: f32):
    probability[FRACTION] = fraction
    probability[EXPONENT] = exponent


@script
def invert(inverse: ~f32, probability: ~f32):
    assign(inverse, 1.0 / probability[FRACTION], -probability[EXPONENT])


@script
def loss_of(likelihood: ~f32) -> f32:
    return 0.0 - (likelihood[EXPONENT] * _LN_2 + log(likelihood[FRACTION]))


def label_weight(labels: Expr, call: Call) -> Expr:
    """The mean divides each loss by the length of its target, and their sum by the batch."""
    return if_then_else(call.reduction == MEAN, 1.0 / cast(larger(labels, 1), f32), 1.0)


def batch_weight(call: Call) -> Expr:
    return if_then_else(call.reduction == MEAN, 1.0 / cast(call.batch, f32), 1.0)


@script
def is_zeroed(loss: f32, zero_infinity: i64) -> bool:
    return zero_infinity != 0 and loss == math.inf


@script
def weighted_loss(likelihood: ~f32, labels: i32, scalars: Scalars) -> f32:
    call, loss = Call(*scalars), loss_of(likelihood)
    return 0.0 if is_zeroed(loss, call.zero_infinity) else loss * label_weight(labels, call)


def slope(log_prob: Expr, probability: Expr, share: Expr) -> Expr:
    """As in torch, this is the gradient of the logits behind a log-softmax. No alignment uses a class at -inf."""
    return if_less(log_prob, _LOWEST, 0.0, probability - share)
