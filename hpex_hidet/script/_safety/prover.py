"""Shows that a polynomial is not negative, by putting bounds in place of its atoms, the latest first.

It stops at the atoms that are known early, to the host or before a loop. What is left is a condition on those.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

from hpex_hidet.script._safety.algebra import MOST, Algebra, Atom, Bound, Poly

_MOST_STEPS, _DEEPEST = 300, 24
_USEFUL_BOUND = 2**20
"""A wider one would give a condition that no real size meets."""


class Junction(NamedTuple):
    is_all: bool
    parts: tuple["Formula", ...]


Formula: TypeAlias = bool | Poly | Junction
"""A polynomial stands for the condition that it is not negative."""
Facts = tuple[Poly, ...]


def _joined(is_all: bool, formulas: Iterable[Formula]) -> Formula:
    parts: dict[Formula, None] = {}
    for formula in formulas:
        if formula is (not is_all):
            return formula
        if isinstance(formula, Junction) and formula.is_all == is_all:
            parts |= dict.fromkeys(formula.parts)
        elif formula is not is_all:
            parts[formula] = None
    return Junction(is_all, tuple(parts)) if len(parts) > 1 else next(iter(parts), is_all)


def all_of(formulas: Iterable[Formula]) -> Formula:
    return _joined(True, formulas)


def any_of(formulas: Iterable[Formula]) -> Formula:
    return _joined(False, formulas)


def _reduced(goal: Poly) -> Poly:
    """Over the ints, 4x - 1 >= 0 says as much as x - 1 >= 0."""
    unit = math.gcd(*(factor for term, factor in goal.terms.items() if term))
    return Poly((term, factor // unit) for term, factor in goal.terms.items()) if unit > 1 else goal


class Prover:
    def __init__(self, algebra: Algebra, is_known: Callable[[Atom], bool]) -> None:
        self._algebra, self._is_known = algebra, is_known
        self._steps = self._depth = 0

    def condition(self, goals: Iterable[Poly], facts: Facts) -> Formula:
        """One under which no goal is negative where no fact is."""
        found = all_of(self._afresh(goal, facts) for goal in goals)
        if isinstance(found, bool):
            return found
        never_runs = [self._afresh(-fact - 1, ()) for fact in facts if self._latest(fact) is None]
        return any_of([found, *never_runs])

    def _afresh(self, goal: Poly, facts: Facts) -> Formula:
        self._steps = 0
        return self._prove(goal, facts)

    def _latest(self, value: Poly) -> Atom | None:
        unknowns = (atom for atom in value.atoms() if not self._is_known(atom))
        return max(unknowns, key=lambda atom: atom.order, default=None)

    def _prove(self, goal: Poly, facts: Facts) -> Formula:
        if (goal := _reduced(goal)).low >= 0 or goal.high < 0:
            return goal.low >= 0
        if (atom := self._latest(goal)) is None:
            return goal
        self._steps += 1
        if self._steps > _MOST_STEPS or self._depth == _DEEPEST or (parts := goal.split(atom)) is None:
            return False
        self._depth += 1
        found = any_of(self._attempts(atom, *parts, facts))
        self._depth -= 1
        return found

    def _attempts(self, atom: Atom, factor: Poly, rest: Poly, facts: Facts) -> Iterator[Formula]:
        for sign in (1, -1):  # a rising goal needs a lower bound, and a falling one an upper
            if (has_sign := self._prove(factor * sign, facts)) is not False:
                ways = (self._by_bound(factor * sign, rest, *bound, facts) for bound in self._bounds(atom, sign, facts))
                yield all_of([has_sign, any_of(ways)])
        if atom.cases:
            yield all_of(self._prove(factor * case.value + rest, (*facts, *case.facts)) for case in atom.cases)

    def _bounds(self, atom: Atom, sign: int, facts: Facts) -> Iterator[tuple[Poly, Poly, Facts]]:
        """Each says that `scale * sign * atom + slack` is not negative, with provisos that make `scale` positive."""
        known = [*(Bound(fact) for fact in reversed(facts) if self._latest(fact) is atom), *atom.bounds]
        if abs(end := atom.low if sign > 0 else atom.high) <= _USEFUL_BOUND:
            known.append(Bound((Poly.of(atom) - end) * sign))
        for claim, provisos in dict.fromkeys(known):
            if (parts := claim.split(atom)) and (scale := parts[0] * sign).high > 0:
                yield scale, parts[1], (scale - 1, *provisos)

    def _by_bound(self, weight: Poly, rest: Poly, scale: Poly, slack: Poly, provisos: Facts, facts: Facts) -> Formula:
        """Shows `weight * x + rest >= 0` from `scale * x + slack >= 0`."""
        is_whole_number = self._latest(rest) is None and max(-rest.low, rest.high) <= MOST
        if scale.high > 1 and 1 < weight.low == weight.high <= MOST and is_whole_number:  # so that no rounding is lost
            weight, rest = Poly.of(1), self._algebra.quotient(rest, weight)
        return all_of(self._prove(goal, facts) for goal in (scale * (rest + 1) - weight * slack - 1, *provisos))
