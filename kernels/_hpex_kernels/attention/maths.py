"""The parameters that only some problems have, on every target. To any other problem's program they add nothing."""

from collections.abc import Sequence
from typing import NamedTuple

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.type import BaseType
from hidet.lang import cast, f32, meta, u32, u64

from _hpex_kernels.attention.problem import SCALES, Problem
from _hpex_kernels.lib.atomics import raise_to
from _hpex_kernels.lib.lanewise import magnitude, to_bits
from _hpex_kernels.lib.script import Named, script

AMAX_S, AMAX_O, AMAX_DS = 0, 1, 0

Factor = Expr | float


def _scale_at(pointer: Expr, number: Expr) -> Expr:
    return if_then_else(cast(pointer, u64) == 0, number, pointer[0] * number)


@script
def raise_amax(amax: ~f32, value: f32):
    """Any number of threads may call it at once, and their order does not show."""
    raise_to(cast(amax, ~u32), to_bits(magnitude(value)))


class Scales(NamedTuple):
    """Expressions that read the scales anew wherever they are used."""

    q: Factor = 1.0
    k: Factor = 1.0
    v: Factor = 1.0
    weights: Factor = 1.0
    """The weights are never rounded to FP8, so their two scales act as one."""
    last: Factor = 1.0
    """That of the output in the forward pass, and of its gradient in the backward pass."""
    amaxes: Expr | None = None
    arguments: Sequence[Expr] = ()
    """The pointers and numbers that they come from."""

    def of_logits(self, scale: Expr) -> Expr:
        return scale * self.q * self.k

    @property
    def of_values(self) -> Factor:
        return self.v * self.weights

    @property
    def ending(self) -> list[Expr]:
        """The arguments for `Parameters.Ending`."""
        return [] if self.amaxes is None else [self.of_values, self.last, self.amaxes]

    # The backward sweeps work on the tensors as they are stored, and these make up for it.

    def stored_delta(self, delta: Expr) -> Expr:
        """Of a row's dO . O, whose O has been scaled already."""
        return delta if self.amaxes is None else if_then_else(self.of_values == 0.0, 0.0, delta / self.of_values)

    @property
    def of_ds(self) -> Factor:
        return self.of_values * self.last

    def of_dq(self, scale: Expr) -> Expr:
        return scale * self.k * self.of_ds

    def of_dk(self, scale: Expr) -> Expr:
        return scale * self.q * self.of_ds

    @property
    def of_dv(self) -> Factor:
        return self.weights * self.last


def scales_of(pointers: Sequence[Expr], numbers: Sequence[Expr]) -> Scales:
    if not pointers:
        return Scales()
    q, k, v, into_weights, from_weights, last = map(_scale_at, pointers, numbers)
    return Scales(q, k, v, into_weights * from_weights, last, pointers[SCALES], [*pointers, *numbers])


class Parameters:
    """The types of what scales, a cap and sinks add to a program's pointers and scalars, and to its last step."""

    def __init__(self, problem: Problem):
        def if_scaled(*kinds: BaseType) -> list[BaseType]:
            return list(kinds) if problem.is_scaled else []

        self.pointers, self.numbers = if_scaled(*[~f32] * (SCALES + 1)), if_scaled(*[f32] * SCALES)
        self.Pointers, self.Numbers = meta.types(self.pointers), meta.types(self.numbers)
        self.Ending = meta.types(if_scaled(f32, f32, ~f32))
        """What multiplies the output before it is measured, what does so afterwards, and the amaxes or null."""
        self.Cap = Named(softcap=f32) if problem.capped else Named()
        self.Sinks = Named(sinks=~f32) if problem.sinks else Named()
        self.SinksAndGradients = Named(sinks=~f32, dsinks=~f32) if problem.sinks else Named()
