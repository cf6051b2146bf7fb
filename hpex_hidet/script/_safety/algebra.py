"""A kernel's ints as polynomials in exact arithmetic.

Whatever is not a sum or a product is an atom, which knows its own bounds. A result that could overflow is one too, so
no proof rests on arithmetic that wraps.
"""

import itertools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

LEAST, MOST = -(2**63), 2**63 - 1

_LARGEST_FORMULA = 40
"""In atoms. A hash uses each value twice in making the next, so that its formula would double with every round."""

_serial = itertools.count()


class Bound(NamedTuple):
    """`claim` is not negative, if none of `provisos` is."""

    claim: "Poly"
    provisos: tuple["Poly", ...] = ()


class Case(NamedTuple):
    value: "Poly"
    facts: tuple["Poly", ...] = ()


@dataclass(eq=False)
class Atom:
    low: int
    high: int
    python: str | None = None
    """In terms of `a`, the call's scalars, if the host can work it out."""
    function: str = ""
    """The one in `script.h` that gives it from `operands`."""
    operands: tuple["Poly", ...] = ()
    size: int = 1
    """Of the formula that those make."""
    bounds: list[Bound] = field(default_factory=list)
    cases: Sequence[Case] = ()
    """If there are any, it equals one of them."""
    order: int = field(default_factory=lambda: next(_serial))
    """Its bounds and cases name only earlier atoms."""


Term = tuple[Atom, ...]


class Poly:
    def __init__(self, terms: Iterable[tuple[Term, int]]) -> None:
        summed: dict[Term, int] = {}
        for term, factor in terms:
            summed[term] = summed.get(term, 0) + factor
        self.terms = {term: factor for term, factor in summed.items() if factor}
        self.low = self.high = 0
        for term, factor in self.terms.items():
            low = high = factor
            for atom in term:
                corners = low * atom.low, low * atom.high, high * atom.low, high * atom.high
                low, high = min(corners), max(corners)
            self.low, self.high = self.low + low, self.high + high

    @classmethod
    def of(cls, value: "Poly | Atom | int") -> "Poly":
        if isinstance(value, Poly):
            return value
        return cls([((value,), 1) if isinstance(value, Atom) else ((), value)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Poly) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __add__(self, other: "Poly | int") -> "Poly":
        return Poly([*self.terms.items(), *Poly.of(other).terms.items()])

    def __neg__(self) -> "Poly":
        return Poly((term, -factor) for term, factor in self.terms.items())

    def __sub__(self, other: "Poly | int") -> "Poly":
        return self + -other

    def __mul__(self, other: "Poly | int") -> "Poly":
        pairs = itertools.product(self.terms.items(), Poly.of(other).terms.items())
        return Poly((tuple(sorted(s + t, key=lambda atom: atom.order)), a * b) for (s, a), (t, b) in pairs)

    def atoms(self) -> Iterator[Atom]:
        return itertools.chain.from_iterable(self.terms)

    def split(self, atom: Atom) -> tuple["Poly", "Poly"] | None:
        """The atom's factor and the rest, unless it is multiplied by itself."""
        if any(term.count(atom) > 1 for term in self.terms):
            return None
        having = [(tuple(a for a in term if a is not atom), n) for term, n in self.terms.items() if atom in term]
        return Poly(having), Poly((term, n) for term, n in self.terms.items() if atom not in term)

    @property
    def python(self) -> str | None:
        if any(atom.python is None for atom in self.atoms()):
            return None
        terms = [[str(n)] * (n != 1 or not term) + [str(a.python) for a in term] for term, n in self.terms.items()]
        return f"({' + '.join(map('*'.join, terms)) or 0})"


def unknown(low: int = LEAST, high: int = MOST, python: str | None = None) -> Poly:
    return Poly.of(Atom(low, high, python))


def between(least: Poly | None, most: Poly | None, low: int = LEAST, high: int = MOST) -> Poly:
    low = low if least is None else max(low, least.low)
    atom = Atom(low, max(low, high if most is None else min(high, most.high)))
    if least is not None:
        atom.bounds.append(Bound(Poly.of(atom) - least))
    if most is not None:
        atom.bounds.append(Bound(most - Poly.of(atom)))
    return Poly.of(atom)


def one_of(*cases: Case) -> Poly:
    return Poly.of(Atom(min(case.value.low for case in cases), max(case.value.high for case in cases), cases=cases))


_PYTHON = {
    "wrapped": f"(({{0}} + {2**63}) % {2**64} - {2**63})",
    "min_int": "min({0}, {1})",
    "max_int": "max({0}, {1})",
    "floor_divide_int": "({1} and {0} // {1})",
    "modulo_int": "({1} and {0} % {1})",
}


def _python(function: str, operands: tuple[Poly, ...]) -> str | None:
    if function not in _PYTHON or not all(texts := [operand.python for operand in operands]):
        return None
    text = _PYTHON[function].format(*texts)
    may_overflow = function == "floor_divide_int" and operands[1].low < 0  # -2**63 // -1
    return _PYTHON["wrapped"].format(text) if may_overflow else text


class Algebra:
    """Makes the atoms that are functions of other values, and gives the same one for the same operands."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Poly] = {}

    def _atom(self, function: str, operands: tuple[Poly, ...], low: int, high: int) -> tuple[Poly, Atom | None]:
        """Its value, and the atom if that is new."""
        if (key := (function, operands)) in self._made:
            return self._made[key], None
        size = 1 + sum(atom.size for operand in operands for atom in operand.atoms())
        if size > _LARGEST_FORMULA:
            atom = Atom(low, high)
        else:
            atom = Atom(low, high, _python(function, operands), function, operands, size)
        return self._made.setdefault(key, Poly.of(atom)), atom

    def wrapped(self, exact: Poly) -> Poly:
        """What 64 bits make of it."""
        if exact.low >= LEAST and exact.high <= MOST:
            return exact
        value, atom = self._atom("wrapped", (exact,), LEAST, MOST)
        if atom:
            fits = exact - LEAST, -exact + MOST
            atom.bounds += Bound(value - exact, fits), Bound(exact - value, fits)
        return value

    def extreme(self, name: str, a: Poly, b: Poly) -> Poly:
        sign, pick = (1, max) if name == "max_int" else (-1, min)
        if (lead := (a - b) * sign).low >= 0 or lead.high <= 0:
            return a if lead.low >= 0 else b
        value, atom = self._atom(name, (a, b), pick(a.low, b.low), pick(a.high, b.high))
        if atom:
            atom.bounds += Bound((value - a) * sign), Bound((value - b) * sign)
            atom.cases = Case(a, (lead,)), Case(b, (-lead,))
        return value

    def quotient(self, a: Poly, b: Poly, function: str = "floor_divide_int") -> Poly:
        """Any other function is C's, which is the same only if `a` is not negative."""
        provisos = (b - 1,) if function == "floor_divide_int" else (b - 1, a)
        if b.low == b.high > 0 and (len(provisos) == 1 or a.low >= 0):
            if not any(n % b.low for term, n in a.terms.items() if term):
                return Poly((term, n // b.low) for term, n in a.terms.items())
            low, high = a.low // b.low, a.high // b.low
        else:
            low, high = (min(a.low, 0), max(a.high, 0)) if b.low >= 0 else (LEAST, MOST)
        value, atom = self._atom(function, (a, b), low, high)
        if atom:
            atom.bounds += Bound(a - b * value, provisos), Bound(b * value + b - 1 - a, provisos)
        return value

    def remainder(self, a: Poly, b: Poly, function: str = "modulo_int") -> Poly:
        provisos = (b - 1,) if function == "modulo_int" else (b - 1, a)
        is_natural = b.low >= 0 and (len(provisos) == 1 or a.low >= 0)
        value, atom = self._atom(function, (a, b), *((0, max(b.high - 1, 0)) if is_natural else (LEAST, MOST)))
        if atom:
            atom.bounds += Bound(value, provisos), Bound(b - 1 - value, provisos), Bound(a - value, (b - 1, a))
        return value

    def bitwise(self, function: str, a: Poly, b: Poly) -> Poly:
        """`function` is "and", "or" or "xor"."""
        naturals = [side.high for side in (a, b) if side.low >= 0]
        if function == "and" and naturals:
            low, high = 0, min(naturals)
        else:
            low, high = (0, 2 ** max(naturals).bit_length() - 1) if len(naturals) == 2 else (LEAST, MOST)
        value, atom = self._atom(function, (a, b), low, high)
        if atom and function == "and":
            atom.bounds += [Bound(claim, (side,)) for side in (a, b) for claim in (value, side - value)]
        return value

    def load(self, memory: Hashable, offset: Poly, low: int, high: int) -> Poly:
        """From memory that nothing writes."""
        return self._made.setdefault((memory, offset), unknown(low, high))
