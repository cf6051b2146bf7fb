"""Makes a loop's tests once, before it starts. On the CPU a loop that holds a test cannot be vectorised."""

import functools
from collections.abc import Iterable
from typing import Any

from hidet.ir import expr
from hidet.ir.dtypes import i64
from hidet.ir.expr import Constant, Expr

from hpex_hidet.script import _values as values
from hpex_hidet.script._safety.algebra import LEAST, MOST, Atom, Poly
from hpex_hidet.script._safety.knowledge import Reader, State
from hpex_hidet.script._safety.prover import Formula, Junction, Prover

_OPERATORS = {"and": expr.BitwiseAnd, "or": expr.BitwiseOr, "xor": expr.BitwiseXor}


def _wrapping(number: int) -> Expr:
    return Constant((number - LEAST) % 2**64 + LEAST, i64)


def _in_128_bits(number: int) -> Expr:
    return values.from_header("wide", int, _wrapping(number >> 64), _wrapping(number))


class Entry:
    """The point just before a loop that holds no other, and the values that can be worked out there."""

    def __init__(self, reader: Reader, state: State) -> None:
        self._reader, self.prover = reader, Prover(reader.algebra, lambda atom: self._atom(atom) is not None)
        self._spelled: dict[Atom, Expr | None] = {}
        self._name([*state.variables.items(), *reader.scalars.items()])
        self.conditions: dict[Expr, Formula] = {}
        """For each test that need not be in the loop, what to test in its place."""
        self.is_certain, self.has_exit = True, False
        """Whether the code that is being read is outside every branch, and whether a way out has come before it."""

    def _name(self, pairs: Iterable[tuple[Expr, Any]]) -> None:
        for name, value in pairs:
            if isinstance(value, Poly) and len(atoms := list(value.atoms())) == 1 and value == Poly.of(atoms[0]):
                self._spelled[atoms[0]] = expr.Cast(name, i64)

    def note_load(self, load: expr.TensorElement, state: State) -> None:
        """One that the first turn makes anyway can be made before it."""
        if self.is_certain and not self.has_exit and load.base in self._reader.constant and self._reader.is_int(load):
            offset = self._reader.value(load.indices[0], state)
            if (spelled := self._poly(offset)) is not None:
                self._name([(expr.TensorElement(load.base, (spelled,)), self._reader.value(load, state))])

    def _atom(self, atom: Atom) -> Expr | None:
        if atom not in self._spelled:
            self._name(self._reader.uniform.items())
        if atom not in self._spelled:
            operands = [self._poly(operand) for operand in atom.operands]
            if atom.function in ("", "/", "%") or any(operand is None for operand in operands):  # C's may trap
                self._spelled[atom] = None
            elif atom.function in _OPERATORS:
                self._spelled[atom] = _OPERATORS[atom.function](*operands)
            else:
                is_bare = atom.function == "wrapped"
                self._spelled[atom] = operands[0] if is_bare else values.from_header(atom.function, int, *operands)
        return self._spelled[atom]

    def _poly(self, value: Poly, constant: Any = _wrapping) -> Expr | None:
        if any(self._atom(atom) is None for atom in value.atoms()):
            return None
        terms = [functools.reduce(expr.Multiply, map(self._atom, term), constant(n)) for term, n in value.terms.items()]
        return functools.reduce(expr.Add, terms) if terms else constant(0)

    def spelled(self, formula: Formula) -> Expr:
        if isinstance(formula, bool):
            return values.convert(bool, formula)
        if isinstance(formula, Junction):
            return functools.reduce(
                expr.LogicalAnd if formula.is_all else expr.LogicalOr, map(self.spelled, formula.parts)
            )
        if formula.low >= LEAST and formula.high <= MOST:
            return expr.LessEqual(_wrapping(0), self._poly(formula))
        if max(-formula.low, formula.high, *map(abs, formula.terms.values())) >= 2**126:
            return values.convert(bool, False)
        return expr.LessEqual(_wrapping(0), self._poly(formula, _in_128_bits))
