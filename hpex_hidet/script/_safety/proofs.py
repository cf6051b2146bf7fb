"""Takes out of a program each test that cannot fail, or that can be made once for the launch or for a loop."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast

from hidet.ir import expr, stmt
from hidet.ir.expr import Constant, Expr, Var

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Stage
from hpex_hidet.script._safety import gpu, trees
from hpex_hidet.script._safety.algebra import Poly, between
from hpex_hidet.script._safety.hoisting import Entry
from hpex_hidet.script._safety.knowledge import LARGEST_SIZE, Reader, State
from hpex_hidet.script._safety.prover import Formula, Junction, Prover, all_of, any_of

NO_PROOFS = -1
"""Among the sites that must be tested, it stands for all."""
_MOST_REMEMBERED = 256
_TRUE = values.convert(bool, True)
_LOOPS = stmt.ForStmt, stmt.WhileStmt
_EXITS = stmt.BreakStmt, stmt.ContinueStmt, stmt.ReturnStmt


def _is_true(node: Any) -> bool:
    return isinstance(node, Constant) and node.value is True


def _folded(node: Any) -> Any:
    """Without the branch that a test guarded."""
    if isinstance(node, expr.LogicalAnd) and (_is_true(node.a) or _is_true(node.b)):
        return node.b if _is_true(node.a) else node.a
    if isinstance(node, expr.IfThenElse) and _is_true(node.cond):
        return node.then_expr
    return stmt.SeqStmt([]) if isinstance(node, stmt.EvaluateStmt) and _is_true(node.expr) else node


def _without(tests: Collection[Expr], node: Any) -> Any:
    if trees.is_test(node) and node in tests:
        return _TRUE
    return _folded(trees.with_children(node, lambda child: _without(tests, child)))


def _flattened(statement: stmt.Stmt) -> Iterator[stmt.Stmt]:
    for part in statement.seq if isinstance(statement, stmt.SeqStmt) else [statement]:
        yield from _flattened(part) if isinstance(part, stmt.SeqStmt) else [part]


def _python(formula: Formula) -> str:
    if isinstance(formula, Junction):
        return f"({(' and ' if formula.is_all else ' or ').join(map(_python, formula.parts))})"
    return f"{formula.python} >= 0" if isinstance(formula, Poly) else str(formula)


class Proofs:
    """What the host must test before a launch, for the tests that a program lacks."""

    def __init__(self, conditions: dict[str, set[int]]) -> None:
        self._sites, self._good = list(conditions.values()), set[tuple[float, ...]]()
        self._hold: Callable[[Sequence[Any]], list[bool]] = eval(
            f"lambda a: [{', '.join(conditions)}]", {"__builtins__": {}, "min": min, "max": max}
        )

    def failing(self, scalars: Sequence[float]) -> frozenset[int]:
        """The sites that this call needs tested after all. They may be mistakes, or a proof too rough."""
        if (key := tuple(scalars)) in self._good:
            return frozenset()
        if all(results := self._hold(scalars)):
            if len(self._good) >= _MOST_REMEMBERED:
                self._good.clear()
            self._good.add(key)
            return frozenset()
        return frozenset().union(*(sites for sites, holds in zip(self._sites, results, strict=True) if not holds))


class _Pass:
    def __init__(self, builder: Builder, reader: Reader, tested: Collection[int]) -> None:
        self._builder, self._reader, self._tested = builder, reader, tested
        self._on_host = Prover(self._reader.algebra, lambda atom: atom.python is not None)
        self._entry: Entry | None = None
        self._may_never_end = False
        self._overflowing: set[Expr] = set()
        self.conditions: dict[Formula, set[int]] = {}

    def stage(self, stage: Stage) -> stmt.Stmt:
        self._may_never_end = False
        body, _ = self._block(stage.body, State())
        if self._overflowing:
            body = gpu.wrapping(body, self._overflowing)
        must_stop = self._may_never_end and not self._builder.target.is_cpu and trees.has_test(body)
        return gpu.stopping(body, self._builder.fault) if must_stop else body

    def _condition(self, node: Expr, state: State, prover: Prover, holds: bool = True) -> Formula:
        """One under which `node` is true, or with `holds=False` false."""
        if isinstance(node, expr.Cast) and node.target_type == values.TYPES[bool]:
            return self._condition(node.expr, state, prover, holds)
        if isinstance(node, expr.LogicalNot):
            return self._condition(node.a, state, prover, not holds)
        if isinstance(node, expr.LogicalAnd):
            return (all_of if holds else any_of)(self._condition(x, state, prover, holds) for x in (node.a, node.b))
        if (gap := self._reader.gap(node, state)) is None:
            return False
        if isinstance(node, expr.LessThan | expr.LessEqual):
            return prover.condition([gap if holds else -gap - 1], state.facts)
        if isinstance(node, expr.Equal) == holds:
            return prover.condition([gap, -gap], state.facts)
        return any_of(prover.condition([side - 1], state.facts) for side in (gap, -gap))

    def _passes(self, test: expr.Call, state: State, prover: Prover) -> Formula:
        if test.func_var.name == "script::holds":
            return self._condition(test.args[2], state, prover)
        index, size = (self._reader.value(operand, state) for operand in test.args[2:])
        return prover.condition([index, size - 1 - index], state.facts)

    def _test(self, test: expr.Call, state: State) -> Expr:
        site, is_trusting = int(test.args[1].value), not (self._builder.is_checked or NO_PROOFS in self._tested)
        on_host = is_trusting and site not in self._tested and self._passes(test, state, self._on_host)
        if on_host is not False:
            for part in on_host.parts if isinstance(on_host, Junction) and on_host.is_all else [on_host]:
                self.conditions.setdefault(part, set()).add(site)
            return _TRUE
        test = expr.Call(test.func_var, test.args)  # its own, as a node may be in many places
        if is_trusting and (entry := self._entry) and (early := self._passes(test, state, entry.prover)) is not False:
            entry.conditions[test] = early
        return test

    @contextmanager
    def _perhaps(self, is_sure: bool = False) -> Iterator[None]:
        """Around code that may not run."""
        if (entry := self._entry) is None or is_sure:
            yield
            return
        was_certain, entry.is_certain = entry.is_certain, False
        yield
        entry.is_certain = was_certain

    def _expression(self, node: Any, state: State) -> Any:
        def under(condition: Expr, arm: Expr, side: int) -> Expr:
            if not trees.has_test(arm) and not _is_true(condition):
                return arm
            with self._perhaps(_is_true(condition)):
                facts = (*state.facts, *self._reader.truth(condition, state)[side])
                return self._expression(arm, State(state.variables, facts))

        if isinstance(node, expr.IfThenElse):
            condition = self._expression(node.cond, state)
            then, otherwise = under(condition, node.then_expr, 0), under(condition, node.else_expr, 1)
            return _folded(trees.replaced(node, cond=condition, then_expr=then, else_expr=otherwise))
        if isinstance(node, expr.LogicalAnd | expr.LogicalOr):
            first = self._expression(node.a, state)
            return _folded(trees.replaced(node, a=first, b=under(first, node.b, isinstance(node, expr.LogicalOr))))
        with self._perhaps(not isinstance(node, expr.Address)):  # which loads nothing
            node = trees.with_children(node, lambda child: self._expression(child, state))
        if type(node) in gpu.WRAPPING and not self._builder.target.is_cpu and self._reader.may_overflow(node, state):
            self._overflowing.add(node)
        if isinstance(node, expr.TensorElement) and self._entry:
            self._entry.note_load(node, state)
        return self._test(node, state) if trees.is_test(node) else node

    def _block(self, statement: stmt.Stmt, state: State) -> tuple[stmt.Stmt, State | None]:
        """The new statement, and the state at its end if that can be reached. It changes `state`."""
        done, goes_on = self._statements(_flattened(statement), state)
        return stmt.SeqStmt(done), state if goes_on else None

    def _statements(self, waiting: Iterator[stmt.Stmt], state: State) -> tuple[list[stmt.Stmt], bool]:
        """Up to the end, or to a closing brace that is given as text."""
        done, goes_on = list[stmt.Stmt](), True
        for statement in waiting:
            if trees.text(statement).startswith("}"):
                return [*done, statement], goes_on
            if trees.text(statement).endswith("{"):  # a `continue` or a `return` may leave it at any point
                inner, _ = self._statements(waiting, state.given(()))
                self._reader.forget(state, inner)
                done += statement, *inner
            elif isinstance(statement, stmt.IfStmt):
                rejoins = self._branches(statement, state, done)
                goes_on &= rejoins
            elif isinstance(statement, _LOOPS):
                self._loop(statement, state, done)
            else:
                done.append(statement := _folded(self._expression(statement, state)))
                if isinstance(statement, stmt.DeclareStmt):
                    self._declare(statement.var, statement.init, state)
                elif isinstance(statement, stmt.AssignStmt) and statement.var in state.variables:
                    self._reader.follow(state, statement)
                elif isinstance(statement, _EXITS):
                    goes_on = False
                    if self._entry:
                        self._entry.has_exit = True
        return done, goes_on

    def _declare(self, variable: Var, value: Expr | None, state: State) -> None:
        self._reader.assign(state, variable, value)
        if (limit := self._builder.limits.get(variable)) is not None:  # the loop that made it knows more
            computed = state.variables[variable]
            self._count(variable, values.convert(int, limit), state)
            (atom,) = cast(Poly, state.variables[variable]).atoms()
            atom.function, atom.operands = "wrapped", (cast(Poly, computed),)

    def _count(self, counter: Var, limit: Expr, state: State) -> Poly:
        last = self._reader.value(limit, state) - 1
        state.variables[counter], state.facts = between(None, last, low=0), (*state.facts, last)
        return last

    def _branches(self, choice: stmt.IfStmt, state: State, done: list[stmt.Stmt]) -> bool:
        truth = self._reader.truth(condition := self._expression(choice.cond, state), state)
        with self._perhaps(_is_true(condition)):
            then, after_then = self._block(choice.then_body, state.given(truth.if_so))
        with self._perhaps():
            otherwise, after_else = self._block(choice.else_body or stmt.SeqStmt([]), state.given(truth.if_not))
        state.join(after_then, after_else)
        is_bare = _is_true(condition) and not any(isinstance(part, stmt.DeclareStmt) for part in then.seq)
        done.append(then if is_bare else stmt.IfStmt(condition, then, otherwise if otherwise.seq else None))
        return bool(after_then or after_else)

    def _loop(self, loop: Any, state: State, done: list[stmt.Stmt]) -> None:
        is_counted, outer = isinstance(loop, stmt.ForStmt), self._entry
        is_innermost = not any(isinstance(node, _LOOPS) for node in trees.nodes(loop.body))
        entry = Entry(self._reader, state) if is_counted and is_innermost and self._builder.target.is_cpu else None
        self._reader.forget(inside := state.given(()), loop.body)
        if is_counted:
            loop = trees.replaced(loop, extent=self._expression(loop.extent, inside))
            last = self._count(loop.loop_var, loop.extent, inside)
            self._may_never_end |= last.python is None and last.high > 2 * LARGEST_SIZE
        else:
            self._may_never_end = True
            loop = trees.replaced(loop, cond=self._expression(loop.cond, inside))
        self._entry = entry
        loop = trees.replaced(loop, body=self._block(loop.body, inside)[0])
        self._entry = outer
        self._reader.forget(state, loop.body)
        if entry and entry.conditions:
            pragmas: list[stmt.Stmt] = []
            while done and trees.text(done[-1]).startswith("#pragma"):
                pragmas.insert(0, done.pop())
            is_safe = values.both(values.less(0, loop.extent), entry.spelled(all_of(entry.conditions.values())))
            quick = stmt.SeqStmt([*pragmas, _without(entry.conditions, loop)])
            loop = stmt.IfStmt(values.convert(bool, is_safe), quick, loop)
        done.append(loop)


def prove(builder: Builder, constant: Collection[Var], tested: Collection[int]) -> Proofs:
    """Rewrites the builder's stages, and empties its sites if no test is left.

    `constant` has the memory that nothing writes, and `tested` the sites that the host must not answer for.
    """
    code, strays = [stage.body for stage in builder.stages], set[Var]()
    while True:
        walk = _Pass(builder, reader := Reader(builder.scalars, builder.sizes, constant, code, strays), tested)
        bodies = [walk.stage(stage) for stage in builder.stages]
        if reader.counters.isdisjoint(strays):
            break
    for stage, body in zip(builder.stages, bodies, strict=True):
        stage.body = body
    conditions = {_python(formula): sites for formula, sites in walk.conditions.items() if formula is not True}
    sizes = [f"a[{position}]" for position, scalar in enumerate(builder.scalars) if scalar in builder.sizes]
    if sizes and NO_PROOFS not in tested:
        conditions[f"max(0, {', '.join(sizes)}) <= {LARGEST_SIZE}"] = {NO_PROOFS}
    if not trees.has_test(bodies):
        builder.sites.clear()
    return Proofs(conditions)
