"""Reads the statements of a kernel, and of the functions that it calls."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hidet.ir.expr import Expr
from hidet.ir.stmt import BlackBoxStmt, BreakStmt, ContinueStmt, IfStmt, ReturnStmt, SeqStmt, Stmt, WhileStmt

from hpex_hidet.script import _loops as loops
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._errors import Location, Mistake
from hpex_hidet.script._expressions import Expressions, Helper
from hpex_hidet.script._reads import Reads
from hpex_hidet.script._scopes import Scopes, Variable
from hpex_hidet.script._sources import body_of
from hpex_hidet.script._tiles import Tile

_DEEPEST_CALLS = 16


@dataclass
class _OpenLoop:
    kind: loops.Loop | None
    """None if it is unrolled."""
    continues: bool = False
    breaks: bool = False


class _Later(SeqStmt):
    """Statements that are added to after they were emitted."""

    def __init__(self) -> None:
        super().__init__([])
        self.seq: list[Stmt] = []


def _depth(location: Location | None) -> int:
    return 1 + _depth(location.caller) if location else 0


def inline(builder: Builder, reads: Reads, helper: Helper, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
    """Emits the function's body, and returns its result."""
    caller, bound = builder.location, helper.signature.bind(*arguments, **keywords)
    if _depth(caller) > _DEEPEST_CALLS:
        raise Mistake(
            f"calls may nest {_DEEPEST_CALLS} deep, so a function that calls itself must stop at compile time"
        )
    bound.apply_defaults()
    scopes = Scopes(builder, reads, helper.function, helper.definition, helper.enclosing)
    for name, value in bound.arguments.items():
        scopes.define(name, values.plain(value))
    builder.location = helper.location._replace(caller=None if caller == helper.location else caller)
    exits = builder.exits
    try:
        reader = Statements(builder, scopes)
        with builder.block() as body:
            has_returned = reader.run(body_of(helper.definition))
    finally:
        builder.location, builder.exits = caller, exits
    return reader.result(body, has_returned)


class Statements(Expressions):
    """Each `visit` of a statement answers whether it always leaves its block."""

    def __init__(self, builder: Builder, scopes: Scopes) -> None:
        super().__init__(builder, scopes)
        self._place = builder.place
        self._loops: list[_OpenLoop] = []
        self._returns: list[tuple[list[Stmt], Any]] = []
        self._returns_early = False

    def inline(self, helper: Helper, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        return inline(self.builder, self.scopes.reads, helper, arguments, keywords)

    def run(self, body: Sequence[ast.stmt]) -> bool:
        return any(self.visit(statement) for statement in body)

    def result(self, body: list[Stmt], has_returned: bool) -> Any:
        if not self._returns_early:
            self.builder.statements += body
            return self._returns[0][1] if has_returned else None
        result = self.merged("result", self._returns if has_returned else [*self._returns, ([], None)])
        for block, _ in self._returns:
            block.append(ReturnStmt(None))
        self.builder.statements += [BlackBoxStmt("[&]() INLINED {"), SeqStmt(body), BlackBoxStmt("}();")]
        return result

    def visit_Return(self, node: ast.Return) -> bool:
        if self.builder.place is not self._place:
            raise Mistake("a worker cannot return from outside its parallel loop; `continue` ends its turn")
        value = self.visit(node.value) if node.value else None
        self._returns_early |= len(self.scopes.blocks) > 1
        later = _Later()
        if self._returns_early:
            self.builder.emit(later)
            self.builder.exits += 1
        self._returns.append((later.seq, value))
        return True

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Expr(self, node: ast.Expr) -> None:
        if isinstance(self.visit(node.value), Expr | Tile) and not isinstance(node.value, ast.Call):
            raise Mistake("this value is not used")

    def visit_FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise Mistake("a function that is defined inside a kernel cannot have decorators")
        self.scopes.assign(node.name, self.local_function(node))

    def visit_Assign(self, node: ast.Assign) -> None:
        value = self.visit(node.value)
        if len(node.targets) > 1:
            value = self.settled("value", value)
        for target in node.targets:
            self.bind(target, value, self.scopes.assign)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        raise Mistake("a variable takes its type from its first value, such as 0 or 0.0; leave the annotation out")

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        if not isinstance(target := node.target, ast.Subscript):
            self.bind(target, self.operate(node.op, *self.visit_all([target, node.value])), self.scopes.assign)
            return
        with self._reading(target):
            tensor, index = self.stored_in(target), self.index(target.slice)
            (index, old), value = self.after((index, self.load(tensor, index)), lambda: self.visit(node.value))
            self.store(tensor, index, self.operate(node.op, old, value))

    def visit_Assert(self, node: ast.Assert) -> None:
        builder, condition = self.builder, values.truth(self.visit(node.test))
        note = str(node.msg.value) if isinstance(node.msg, ast.Constant) else ast.unparse(node.msg or node.test)
        message = f"assertion failed: {note}"
        if condition is False and len(self.scopes.blocks) == 1 and builder.is_unconditional:
            raise Mistake(message)
        if condition is not True and builder.is_unconditional:
            builder.assume(condition, message)
        else:
            builder.check(condition, message)

    def _branch(self, body: Sequence[ast.stmt]) -> tuple[list[Stmt], dict[str, Any], bool]:
        with self.builder.block() as statements, self.scopes.block() as names:
            return statements, names, self.run(body)

    def visit_If(self, node: ast.If) -> bool:
        if not isinstance(condition := self.truth(self.visit(node.test)), Expr):
            return self.run(node.body if condition else node.orelse)
        self.builder.require_worker("an `if` on a run-time value")
        branches = [self._branch(node.body), self._branch(node.orelse)]
        going_on = [(statements, names) for statements, names, has_left in branches if not has_left]
        common = {}
        for name in going_on[0][1] if going_on else ():
            found = [names.get(name) for _, names in going_on]
            found = [value.var if isinstance(value, Variable) else value for value in found]
            if all(map(values.is_number, found)):
                common[name] = self.merged(name, [(going_on[i][0], value) for i, value in enumerate(found)])
        then, otherwise = (statements for statements, _, _ in branches)
        self.builder.emit(IfStmt(condition, SeqStmt(then), SeqStmt(otherwise) if otherwise else None))
        for name, value in common.items():
            self.scopes.define(name, value)
        return not going_on

    def _run_loop_body(self, loop: _OpenLoop, body: Sequence[ast.stmt]) -> bool:
        self._loops.append(loop)
        try:
            return self.run(body)
        finally:
            self._loops.pop()

    def visit_For(self, node: ast.For) -> bool:
        if node.orelse:
            raise Mistake("a kernel's loops have no `else`")
        if isinstance(loop := self.iterable(node.iter), tuple):
            for item in loop:
                self.bind(node.target, item, self.scopes.count_with)
                if self._run_loop_body(_OpenLoop(None), node.body):
                    return True
            return False

        def body(index: Any) -> None:
            with self.scopes.block(), self.builder.block() as statements:
                self.bind(node.target, index, self.scopes.count_with)
                self._run_loop_body(opened := _OpenLoop(loop), node.body)
            if opened.continues and not loop.allows_break:  # on a GPU, there may be no loop around it
                statements = [BlackBoxStmt("do {"), *statements, BlackBoxStmt("} while (false);")]
            self.builder.statements += statements

        loop.run(self.builder, body)
        return False

    def visit_While(self, node: ast.While) -> bool:
        builder = self.builder
        builder.require_worker("a `while` loop")
        if node.orelse:
            raise Mistake("a kernel's loops have no `else`")
        with builder.block() as body, builder.repeated(None), self.scopes.block():
            with builder.when(is_over := values.negation(self.visit(node.test))):
                builder.emit(BreakStmt())
            self._run_loop_body(opened := _OpenLoop(loops.Range(0, 0, 1)), node.body)
        builder.emit(WhileStmt(values.convert(bool, True), SeqStmt(body)))
        return is_over is False and not opened.breaks

    def visit_Break(self, node: ast.Break) -> bool:
        if not ((loop := self._loops[-1].kind) and loop.allows_break):
            raise Mistake("`break` works only in a loop over a range, and in `while`")
        self._loops[-1].breaks = True
        self.builder.emit(BreakStmt())
        return True

    def visit_Continue(self, node: ast.Continue) -> bool:
        if self._loops[-1].kind is None:
            raise Mistake("`continue` does not work in an unrolled loop; use `if`")
        self._loops[-1].continues = True
        self.builder.emit(ContinueStmt())
        return True
