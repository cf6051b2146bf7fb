"""What is known of a kernel's ints and conditions at one point in it."""

import operator
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hidet.ir import expr, stmt
from hidet.ir.dtypes import boolean, i64
from hidet.ir.expr import Constant, Expr, Var
from hidet.ir.tools.type_infer import TypeInfer
from hidet.ir.type import DataType

from hpex_hidet.script._safety import trees
from hpex_hidet.script._safety.algebra import LEAST, MOST, Algebra, Case, Poly, between, one_of, unknown
from hpex_hidet.script._safety.prover import Facts, Prover

LARGEST_SIZE = 2**40
"""Proofs take this for granted, so that most sums of sizes plainly cannot overflow. The host tests it."""
_FARTHEST = 2**61
"""A counter that stays this near to zero cannot wrap in one step."""
_MOST_ATOMS = 64
_IMPOSSIBLE = (Poly.of(-1),)
_ARITHMETIC: dict[type, Callable[..., Poly]] = {
    expr.Add: operator.add,
    expr.Sub: operator.sub,
    expr.Multiply: operator.mul,
    expr.Neg: operator.neg,
}
_BITWISE = {expr.BitwiseAnd: "and", expr.BitwiseOr: "or", expr.BitwiseXor: "xor"}


class Truth(NamedTuple):
    """What follows from a condition, as polynomials that are not negative."""

    if_so: Facts = ()
    if_not: Facts = ()


def _either(first: Facts, second: Facts) -> Facts:
    if _IMPOSSIBLE[0] in first or _IMPOSSIBLE[0] in second:
        return second if _IMPOSSIBLE[0] in first else first
    return tuple(fact for fact in first if fact in second)


def _chosen(condition: Truth, then: Poly | Truth, otherwise: Poly | Truth) -> Poly | Truth:
    if isinstance(then, Poly) and isinstance(otherwise, Poly):
        return one_of(Case(then, condition.if_so), Case(otherwise, condition.if_not))
    assert isinstance(then, Truth) and isinstance(otherwise, Truth)
    return Truth(
        *(_either((*condition.if_so, *a), (*condition.if_not, *b)) for a, b in zip(then, otherwise, strict=True))
    )


@dataclass
class State:
    """Facts speak of atoms, which never change. So an assignment leaves them all true."""

    variables: dict[Var, Poly | Truth] = field(default_factory=dict)
    facts: Facts = ()

    def given(self, facts: Facts) -> "State":
        return State(dict(self.variables), (*self.facts, *facts))

    def join(self, then: "State | None", otherwise: "State | None") -> None:
        """Goes on after an `if`. A branch is None if it never reaches its end."""
        if then and otherwise:
            start = len(self.facts)
            condition = Truth(then.facts[start:], otherwise.facts[start:])
            for name in self.variables:
                a, b = then.variables[name], otherwise.variables[name]
                self.variables[name] = a if a is b else _chosen(condition, a, b)
        elif only := then or otherwise:
            self.variables, self.facts = {name: only.variables[name] for name in self.variables}, only.facts


def _range_of(kind: DataType) -> tuple[int, int]:
    bits = 8 * kind.nbytes
    return (0, 2**bits - 1) if kind.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def _step(assignment: stmt.AssignStmt) -> int | None:
    """How much it adds to its variable, if that is a constant."""
    if not (isinstance(value := assignment.value, expr.Add | expr.Sub) and value.a is assignment.var):
        return None
    if not (isinstance(value.b, Constant) and abs(step := value.b.value) <= _FARTHEST):
        return None
    return int(step if isinstance(value, expr.Add) else -step)


def _changed_unseen(code: Any) -> Iterator[Expr]:
    """Variables that may change in ways that the reader does not follow."""
    assigned = {node.var for node in trees.nodes(code) if isinstance(node, stmt.AssignStmt)}
    for node in trees.nodes(code):
        if isinstance(node, expr.Address | expr.Reference):
            yield node.expr
        elif isinstance(node, stmt.AsmStmt):
            yield from node.output_exprs
        elif isinstance(node, stmt.ForStmt) and node.loop_var in assigned:
            yield node.loop_var


class Reader:
    """Turns expressions into polynomials and facts. `constant` has the memory that nothing writes.

    A variable whose steps in a loop all go one way is taken for a counter, which never passes its first value. That is
    false if it wraps, and g++ can add up 2**60 steps at once. So a reading stands only if no counter is among `strays`.
    """

    def __init__(
        self, scalars: Sequence[Var], sizes: Collection[Var], constant: Collection[Var], code: Any, strays: set[Var]
    ) -> None:
        self.counters, self.strays = set[Var](), strays
        self.algebra, self.type_of, self.constant = Algebra(), TypeInfer(), constant
        self._static = Prover(self.algebra, lambda atom: False)
        self.scalars = {
            scalar: unknown(*((0, LARGEST_SIZE) if scalar in sizes else (LEAST, MOST)), f"a[{position}]")
            for position, scalar in enumerate(scalars)
            if scalar.type == i64
        }
        self.uniform: dict[Expr, Poly] = {}
        """Expressions of the scalars alone that are beyond the algebra, each as it converts to an int."""
        self._arguments = set(scalars)
        self._volatile = set(_changed_unseen(code))
        self._position = {"thread": unknown(0, 2**10 - 1), "block": unknown(0, 2**31 - 2)}

    def is_int(self, value: Expr) -> bool:
        kind = value.type if isinstance(value, Var) else self.type_of(value)
        return isinstance(kind, DataType) and kind.name.startswith(("int", "uint8", "uint16"))

    def assign(self, state: State, variable: Var, value: Expr | None) -> None:
        if variable in self._volatile:
            return
        if variable.type == boolean:
            is_bool = value is not None and self.type_of(value) == boolean
            state.variables[variable] = self.truth(value, state) if is_bool else Truth()
        elif self.is_int(variable):
            state.variables[variable] = self._converted(value, variable.type, state)

    def follow(self, state: State, assignment: stmt.AssignStmt) -> None:
        self.assign(state, variable := assignment.var, assignment.value)
        if (step := _step(assignment)) and isinstance(new := state.variables[variable], Poly):
            room = (-new if step > 0 else new) + _FARTHEST
            if variable not in self.strays and self._static.condition([room], state.facts) is not True:
                self.strays.add(variable)

    def forget(self, state: State, code: Any) -> None:
        """Allows for any of the assignments in `code`, any number of times."""
        steps: dict[Var, list[int | None]] = {}
        for node in trees.nodes(code):
            if isinstance(node, stmt.AssignStmt) and node.var in state.variables:
                steps.setdefault(node.var, []).append(_step(node))
        for variable, found in steps.items():
            old = state.variables[variable]
            self.assign(state, variable, None)
            if variable in self.strays or variable.type != i64 or not isinstance(old, Poly):
                continue
            rises, falls = (all(step is not None and step * sign >= 0 for step in found) for sign in (1, -1))
            if (rises or falls) and max(-old.low, old.high) <= _FARTHEST:
                least, most = (old, None) if rises else (None, old)
                state.variables[variable] = between(least, most, -_FARTHEST, _FARTHEST)
                self.counters.add(variable)

    def _converted(self, value: Expr | None, kind: DataType, state: State) -> Poly:
        low, high = _range_of(kind)
        if value is not None and self.type_of(value) == boolean:
            condition = self.truth(value, state)
            return one_of(Case(Poly.of(1), condition.if_so), Case(Poly.of(0), condition.if_not))
        found = self.value(value, state) if value is not None and self.is_int(value) else None
        if found and low <= found.low and found.high <= high:
            return found
        return self._opaque(value, low, high) if kind == i64 else unknown(low, high)

    def _opaque(self, value: Expr | None, low: int = LEAST, high: int = MOST) -> Poly:
        leaves = (node for node in trees.nodes(value) if isinstance(node, Var))
        if value is None or not all(leaf in self._arguments or leaf.type.is_func_type() for leaf in leaves):
            return unknown(low, high)
        if any(isinstance(node, expr.Call) and not node.args for node in trees.nodes(value)):
            return unknown(low, high)
        return self.uniform.setdefault(value, unknown(low, high))

    def value(self, value: Expr, state: State) -> Poly:
        return self.algebra.wrapped(self._exact(value, state))

    def may_overflow(self, operation: Expr, state: State) -> bool:
        """Of a sum, a difference, a product, a negation or a left shift."""
        if self.type_of(operation) != i64:
            return False
        a, *others = (self.value(operand, state) for operand in trees.operands(operation))
        if isinstance(operation, expr.LeftShift):
            return a.low < 0 or others[0].high > 63 or a.high << max(others[0].high, 0) > MOST
        exact = _ARITHMETIC[type(operation)](a, *others)
        return exact.low < LEAST or exact.high > MOST

    def _exact(self, node: Expr, state: State) -> Poly:
        """The value modulo 2**64."""
        if not self.is_int(node):
            return self._converted(node, i64, state)
        if isinstance(node, Constant):
            return Poly.of(int(node.value))
        if isinstance(node, Var):
            found = self.scalars.get(node) or state.variables.get(node)
            return found if isinstance(found, Poly) and node not in self._volatile else unknown()
        kind = self.type_of(node)
        if isinstance(node, expr.Cast):
            return self._converted(node.expr, kind, state)
        if isinstance(node, expr.TensorElement):
            if node.base not in self.constant:
                return unknown(*_range_of(kind))
            return self.algebra.load(node.base, self.value(node.indices[0], state), *_range_of(kind))
        if (found := self._operation(node, state)) is None or len(list(found.atoms())) > _MOST_ATOMS:
            return self._opaque(node)
        low, high = _range_of(kind)
        return found if kind == i64 or low <= found.low <= found.high <= high else unknown()

    def _operation(self, node: Expr, state: State) -> Poly | None:
        algebra = self.algebra
        if type(node) in _ARITHMETIC:
            return _ARITHMETIC[type(node)](*(self._exact(operand, state) for operand in trees.operands(node)))
        if isinstance(node, expr.IfThenElse):
            condition = self.truth(node.cond, state)
            arms = zip((node.then_expr, node.else_expr), condition, strict=True)
            return one_of(*(Case(self.value(arm, state), facts) for arm, facts in arms))
        if isinstance(node, expr.LeftShift | expr.RightShift) and isinstance(node.b, Constant):
            a, unit = self.value(node.a, state), Poly.of(2 ** int(node.b.value))
            return a * unit if isinstance(node, expr.LeftShift) else algebra.quotient(a, unit)
        if isinstance(node, expr.Div | expr.Mod) or type(node) in _BITWISE:
            a, b = self.value(node.a, state), self.value(node.b, state)
            if type(node) in _BITWISE:
                return algebra.bitwise(_BITWISE[type(node)], a, b)
            return algebra.quotient(a, b, "/") if isinstance(node, expr.Div) else algebra.remainder(a, b, "%")
        name = node.func_var.name.removeprefix("script::") if isinstance(node, expr.Call) else ""
        if name in ("min_int", "max_int", "floor_divide_int", "modulo_int"):
            a, b = (self.value(operand, state) for operand in node.args)
            if name in ("min_int", "max_int"):
                return algebra.extreme(name, a, b)
            return algebra.remainder(a, b) if name == "modulo_int" else algebra.quotient(a, b)
        return self._position.get(name)

    def _nonzero(self, value: Poly, state: State) -> Truth:
        sides = [side - 1 for side in (value, -value) if self._static.condition([side], state.facts) is True]
        return Truth(tuple(sides), (value, -value))

    def truth(self, node: Any, state: State) -> Truth:
        if isinstance(node, Constant):
            return Truth((), _IMPOSSIBLE) if node.value else Truth(_IMPOSSIBLE, ())
        if isinstance(node, Var) and isinstance(found := state.variables.get(node), Truth):
            return found
        if isinstance(node, expr.Cast) and node.target_type == boolean:
            return self.truth(node.expr, state)
        if isinstance(node, expr.LogicalNot):
            return Truth(*reversed(self.truth(node.a, state)))
        if isinstance(node, expr.LogicalAnd):
            return Truth((*self.truth(node.a, state).if_so, *self.truth(node.b, state).if_so))
        if isinstance(node, expr.IfThenElse):
            condition, *arms = (self.truth(part, state) for part in (node.cond, node.then_expr, node.else_expr))
            return Truth(*_chosen(condition, *arms))  # type: ignore[misc]
        if (gap := self.gap(node, state)) is None:
            return Truth()
        if isinstance(node, expr.LessThan | expr.LessEqual):
            return Truth((gap,), (-gap - 1,))
        return (
            Truth(*reversed(self._nonzero(gap, state))) if isinstance(node, expr.Equal) else self._nonzero(gap, state)
        )

    def gap(self, node: Expr, state: State) -> Poly | None:
        """An order of ints holds just where this is not negative, and their equality just where it is zero."""
        if self.is_int(node):
            return self.value(node, state)
        if not isinstance(node, expr.LessThan | expr.LessEqual | expr.Equal | expr.NotEqual):
            return None
        if not (self.is_int(node.a) and self.is_int(node.b)):
            return None
        return self.value(node.b, state) - self.value(node.a, state) - isinstance(node, expr.LessThan)
