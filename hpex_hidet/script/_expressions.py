"""Reads the expressions of a kernel. Whatever is known at compile time is worked out there and then."""

import ast
import functools
import inspect
import itertools
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from hidet.ir.expr import Expr, Var
from hidet.ir.mapping import TaskMapping
from hidet.ir.stmt import AssignStmt, DeclareStmt, IfStmt, SeqStmt, Stmt
from hidet.lang.constructs.loops import TaskMappingLoopIterable
from hidet.lang.constructs.meta import HidetMetaLoopIterable

from hpex_hidet.script import _foreign as foreign
from hpex_hidet.script import _loops as loops
from hpex_hidet.script import _reductions as reductions
from hpex_hidet.script import _tiles as tiles
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Place
from hpex_hidet.script._errors import Location, Mistake
from hpex_hidet.script._intrinsics import INTRINSICS, MOST_UNROLLED, SPECIAL_FORMS, operate
from hpex_hidet.script._purity import refuse_impure
from hpex_hidet.script._scopes import Scopes
from hpex_hidet.script._sources import Definition, definition_of
from hpex_hidet.script._views import Lanes, Span, View
from hpex_hidet.script._vocabulary import OutsideKernel

_REDUCTIONS: dict[Any, str] = {sum: "sum", max: "max", min: "min", any: "max", all: "min"}
_ON_TUPLES = (tuple, list, zip, enumerate, isinstance)
"""Built-ins that only move values about, so that it does not matter whether those are known."""


@dataclass(eq=False)
class Helper:
    """A function whose body is written out wherever it is called."""

    function: FunctionType
    definition: Definition
    signature: inspect.Signature
    enclosing: Scopes | None = None
    description = "a function"

    @classmethod
    def of(cls, function: FunctionType) -> "Helper":
        return cls(function, definition_of(function), inspect.signature(function, follow_wrapped=False))

    @property
    def location(self) -> Location:
        name = getattr(self.definition, "name", "<lambda>")
        return Location(self.function.__code__.co_filename, name, self.definition.lineno)


def _is_python(value: Any) -> bool:
    """Whether ordinary Python code could work with it."""
    if isinstance(value, tuple):
        return all(map(_is_python, value))
    if isinstance(value, TaskMapping):
        return not values.varies(values.plain(value.task_shape))
    return not isinstance(value, Expr | View | Helper | loops.Loop | tiles.Tile)


class Expressions:
    def __init__(self, builder: Builder, scopes: Scopes) -> None:
        self.builder, self.scopes = builder, scopes

    def inline(self, helper: Helper, arguments: Sequence[Any], keywords: dict[str, Any]) -> Any:
        raise NotImplementedError

    @contextmanager
    def _reading(self, node: ast.expr | ast.stmt) -> Iterator[None]:
        outer = self.builder.location
        self.builder.location = here = outer.at(node)
        try:
            with here.blamed():
                yield
        finally:
            self.builder.location = outer

    def visit(self, node: ast.expr | ast.stmt) -> Any:
        with self._reading(node):
            if (read := getattr(self, f"visit_{type(node).__name__}", None)) is None:
                raise Mistake(f"a kernel cannot use this part of Python ({type(node).__name__})")
            return values.plain(read(node))

    def after(self, earlier: Any, read: Callable[[], Any]) -> tuple[Any, Any]:
        """Both values, in Python's order. A helper's statements come before the expression that calls it, so `earlier`
        is worked out first, in case the helper writes what that reads."""
        start, writes = len(self.builder.statements), self.builder.writes
        later = read()
        if statements := self.builder.statements[start:]:
            del self.builder.statements[start:]
            earlier = self.builder.settled("operand", earlier)
            if writes != self.builder.writes:  # a tile costs too much to settle for nothing
                earlier = tiles.read_early(self.builder, earlier)
            self.builder.statements += statements
        return earlier, later

    def settled(self, name: str, value: Any) -> Any:
        return tiles.settled(self.builder, name, value)

    def _items(self, node: ast.expr) -> tuple[Any, ...]:
        return self.unpacked(self.visit(node.value)) if isinstance(node, ast.Starred) else (self.visit(node),)

    def visit_all(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        found: tuple[Any, ...] = ()
        for node in nodes:
            found, new = self.after(found, functools.partial(self._items, node))
            found += new
        return found

    def unpacked(self, value: Any) -> tuple[Any, ...]:
        if isinstance(value, Expr | View | loops.Loop | torch.Tensor) or not hasattr(value, "__iter__"):
            raise Mistake(f"expected a sequence that is known at compile time, got {values.describe(value)}")
        items = tuple(itertools.islice(value, MOST_UNROLLED + 1))
        if len(items) > MOST_UNROLLED:
            raise Mistake(f"a sequence may have {MOST_UNROLLED} items at most")
        return values.plain(items)

    def visit_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def visit_Name(self, node: ast.Name) -> Any:
        return self.scopes.read(node.id)

    def visit_Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return self.visit_all(node.elts)

    visit_List = visit_Tuple

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.visit(node.value), node.attr
        if isinstance(owner, tiles.Tile):
            return tiles.attribute(self.builder, owner, name)
        foreign.refuse_attribute(owner, name)
        if isinstance(owner, View):
            return owner.attribute(name)
        if isinstance(owner, Expr):
            raise Mistake(f"{values.describe(owner)} has no attribute {name}; the functions of `math` work on it")
        if isinstance(owner, TaskMapping):
            return getattr(owner, name)
        return self.scopes.reads.read((id(owner), "attribute", name), functools.partial(getattr, owner, name))

    def visit_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.visit(part) for part in (node.lower, node.upper, node.step)))

    def _span(self, node: ast.Slice) -> Span:
        lower, upper = node.lower, node.upper
        if node.step:
            raise Mistake("a slice of a tensor cannot have a step; pass a strided view of the tensor")
        start = values.integer("the start of a slice", self.visit(lower)) if lower else 0
        match upper:
            case None:
                return Span(start, None)
            case ast.BinOp(left, ast.Add(), right) if lower and ast.dump(left) == ast.dump(lower):
                return Span(start, values.integer("the extent of a slice", self.visit(right)))
        stop = values.integer("the end of a slice", self.visit(upper))
        return Span(start, tiles.constant_difference(stop, start))

    def index(self, node: ast.expr) -> tuple[Any, ...]:
        """Indices, of which the last may be a vector's `Lanes`, or else a tile's `Cut`."""
        items: tuple[Any, ...] = ()
        for part in node.elts or [node] if isinstance(node, ast.Tuple) else [node]:
            if isinstance(part, ast.Slice):
                items += (self._span(part),)
            else:
                items, new = self.after(items, functools.partial(self._items, part))
                items += new
        if tiles.has_tile(items):
            raise Mistake("a tile cannot be an index; copy what you need to a register_tensor, and slice that")
        match [item for item in items if item is None or isinstance(item, Span)]:
            case []:
                return items
            case [_, _]:
                return tiles.Cut.of(self.builder, items)
            case [Span(start, int(extent)) as span] if span is items[-1] and extent == self.builder.lanes:
                return *items[:-1], Lanes(start)
        raise Mistake(
            "a slice of a tensor is one vector, and must have the form `start : start + lanes()`, or else a tile, "
            "which has two, as in x[i : i + 64, j : j + 64] or x[None, j : j + 64]"
        )

    def load(self, tensor: View, index: tuple[Any, ...]) -> Any:
        if isinstance(index, tiles.Cut):
            return tiles.load(self.builder, tensor, index)
        return tensor.load(self.builder, index)

    def store(self, tensor: View, index: tuple[Any, ...], value: Any) -> None:
        if isinstance(index, tiles.Cut):
            tiles.store(self.builder, tensor, index, value)
        else:
            tensor.store(self.builder, index, value)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if isinstance(owner := self.visit(node.value), View):
            return self.load(owner, self.index(node.slice))
        if isinstance(owner, tiles.Tile):
            raise Mistake("a tile cannot be indexed; store it in a register_tensor, and index that")
        if isinstance(owner, Expr | torch.Tensor):
            raise Mistake(f"{values.describe(owner)} cannot be indexed")
        if values.varies(key := self.visit(node.slice)):
            raise Mistake(f"{values.describe(owner)} needs a compile-time index; use unrolled(...) or register_tensor")
        if isinstance(owner, tuple | str | range):
            return owner[key]
        return self.scopes.reads.read((id(owner), "item", repr(key)), lambda: owner[key])

    def operate(self, op: ast.AST, a: Any, b: Any) -> Any:
        if isinstance(op, ast.MatMult) or isinstance(a, tiles.Tile) or isinstance(b, tiles.Tile):
            return tiles.operate(self.builder, type(op), a, b)
        return operate(self.builder, type(op), a, b)

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self.operate(node.op, *self.visit_all([node.left, node.right]))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(operand := self.visit(node.operand), tiles.Tile):
            return tiles.unary(self.builder, type(node.op), operand)
        return values.unary(type(node.op), operand)

    def visit_Compare(self, node: ast.Compare) -> Any:
        def from_link(left: Any, link: int) -> Any:
            left, right = self.after(left, lambda: self.visit(node.comparators[link]))
            holds = self.operate(node.ops[link], left, right)
            if link + 1 == len(node.ops):
                return holds
            return self.choose(holds, lambda: from_link(right, link + 1), lambda: False)

        return from_link(self.visit(node.left), 0)

    def truth(self, value: Any) -> Any:
        if isinstance(value, tiles.Tile):
            raise Mistake(f"expected one condition, got {value.description}; use script.where, with &, | and ~")
        return values.truth(value)

    def choose(self, condition: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        """Only the chosen arm runs, and at compile time only it is read."""
        if not isinstance(condition := self.truth(condition), Expr):
            return then() if condition else otherwise()
        with self.builder.arm(condition) as first:
            a = then()
        with self.builder.arm(values.negation(condition)) as second:
            b = otherwise()
        if not first and not second and values.is_number(a) and values.is_number(b):
            return (
                values.both(condition, a) if b is False and values.kind(a) is bool else values.select(condition, a, b)
            )
        result = self.merged("chosen", [(first, a), (second, b)])
        self.builder.emit(IfStmt(condition, SeqStmt(first), SeqStmt(second)))
        return result

    def merged(self, name: str, branches: Sequence[tuple[list[Stmt], Any]]) -> Any:
        """Declares one variable for the values of several branches, and ends each branch by assigning to it."""
        first, *others = results = [value for _, value in branches]
        is_constant = not (values.varies(first) or isinstance(first, View) or tiles.has_tile(first))
        if is_constant and all(other is first for other in others):
            return first
        if all(isinstance(value, tuple) and len(value) == len(first) for value in results):
            parts = range(len(first))
            return tuple(self.merged(name, [(block, value[part]) for block, value in branches]) for part in parts)
        self.builder.require_worker("a choice that is made at run time")
        if tiles.has_tile(tuple(results)):
            raise Mistake("a run-time choice cannot give a tile; use script.where, or change a variable inside an `if`")
        if not all(map(values.is_number, results)):
            raise Mistake(f"a run-time choice is between numbers, got {' and '.join(map(values.describe, results))}")
        kind = values.widest(*map(values.kind, results))
        self.builder.emit(DeclareStmt(variable := Var(name, values.TYPES[kind])))
        for block, value in branches:
            block.append(AssignStmt(variable, values.convert(kind, value)))
        return variable

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self.choose(self.visit(node.test), lambda: self.visit(node.body), lambda: self.visit(node.orelse))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        is_and = isinstance(node.op, ast.And)

        def from_operand(position: int) -> Any:
            value = self.visit(node.values[position])
            if position + 1 == len(node.values):
                return value
            decided = not is_and if isinstance(value, Expr) and values.kind(value) is bool else value
            arms = (lambda: from_operand(position + 1)), (lambda: decided)
            return self.choose(value, *(arms if is_and else arms[::-1]))

        return from_operand(0)

    def local_function(self, node: Definition) -> Helper:
        given, kinds = node.args, inspect.Parameter
        if given.vararg or given.kwarg:
            raise Mistake("a function that is defined inside a kernel cannot have *args or **kwargs")
        positional = [*given.posonlyargs, *given.args]
        defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults, *given.kw_defaults]
        parameters = [
            inspect.Parameter(
                parameter.arg,
                kinds.POSITIONAL_OR_KEYWORD if parameter in positional else kinds.KEYWORD_ONLY,
                default=self.settled(parameter.arg, self.visit(default)) if default else kinds.empty,
            )
            for parameter, default in zip([*positional, *given.kwonlyargs], defaults, strict=True)
        ]
        return Helper(self.scopes.function, node, inspect.Signature(parameters), self.scopes.frozen())

    visit_Lambda = local_function

    def bind(self, target: ast.expr, value: Any, to_name: Callable[[str, Any], None]) -> None:
        if isinstance(target, ast.Name):
            to_name(target.id, value)
        elif isinstance(target, ast.Subscript):
            with self._reading(target):
                value, (tensor, index) = self.after(value, lambda: (self.stored_in(target), self.index(target.slice)))
                self.store(tensor, index, value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = self.settled("item", self.unpacked(value))  # so that `a, b = b, a` swaps
            for star, part in enumerate(target.elts):
                if isinstance(part, ast.Starred) and (end := star + len(items) - len(target.elts) + 1) >= star:
                    items = (*items[:star], items[star:end], *items[end:])
            if len(items) != len(target.elts):
                raise Mistake(f"expected {len(target.elts)} values to unpack, got {len(items)}")
            for part, item in zip(target.elts, items, strict=True):
                self.bind(part.value if isinstance(part, ast.Starred) else part, item, to_name)
        else:
            raise Mistake("a kernel assigns only to names and to the elements of tensors")

    def stored_in(self, target: ast.Subscript) -> View:
        if not isinstance(owner := self.visit(target.value), View):
            raise Mistake(f"cannot assign to an item of {values.describe(owner)}; register_tensor makes an array")
        return owner

    def iterable(self, node: ast.expr) -> loops.Loop | tuple[Any, ...]:
        """A run-time loop, or the items to write its body out for."""
        found = self.visit(node)
        with self._reading(node):
            if isinstance(found, range) and self.builder.place is not Place.HOST:
                return loops.Range(found.start, found.stop, found.step)
            if isinstance(found, TaskMappingLoopIterable):
                return loops.Tasks(found.task_mapping, found.worker, found.bind_tuple())
            if isinstance(found, TaskMapping):
                raise Mistake("loop over parallel(mapping), or over mapping.on(worker)")
            if isinstance(found, HidetMetaLoopIterable | loops.Loop):
                return found if isinstance(found, loops.Loop) else self.unpacked(found.iterable)
            return self.settled("item", items) if tiles.has_tile(items := self.unpacked(found)) else items

    def visit_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        items: list[Any] = []

        def from_clause(position: int) -> None:
            if position == len(node.generators):
                items.append(self.settled("item", self.visit(node.elt)))
                return
            clause = node.generators[position]
            for item in self.unpacked(self.visit(clause.iter)):
                self.bind(clause.target, item, self.scopes.define_counter)
                if values.varies(conditions := tuple(map(values.truth, self.visit_all(clause.ifs)))):
                    raise Mistake("the length of a list must be known at compile time")
                if all(conditions):
                    from_clause(position + 1)

        with self.scopes.block():
            from_clause(0)
        return tuple(items)

    visit_GeneratorExp = visit_ListComp

    def _reduce(self, function: Any, node: ast.GeneratorExp) -> Any:
        builder, name, is_logical = self.builder, _REDUCTIONS[function], function in (any, all)
        if builder.place is Place.HOST:
            return INTRINSICS[function](builder, self.visit(node))

        def on_item(position: int, accumulate: loops.Body, item: Any) -> None:
            clause = node.generators[position]
            with self.scopes.block():
                self.bind(clause.target, item, self.scopes.define_counter)
                with self.only_if(clause.ifs) as is_possible:
                    if is_possible and clause is node.generators[-1]:
                        term = self.visit(node.elt)
                        accumulate(values.truth(term) if is_logical else term)
                    elif is_possible:
                        over(self.iterable(node.generators[position + 1].iter), position + 1, accumulate)

        def over(loop: loops.Loop | tuple[Any, ...], position: int, accumulate: loops.Body) -> None:
            if isinstance(loop, loops.Parallel | loops.Blocks):
                raise Mistake("only the first loop of a generator can be parallel")
            if isinstance(loop, loops.Loop):
                loop.run(builder, functools.partial(on_item, position, accumulate))
            else:
                for item in loop:
                    on_item(position, accumulate, item)

        if isinstance(first := self.iterable(node.generators[0].iter), loops.Parallel):
            total = reductions.in_parallel(
                builder, name, lambda add, lane: first.run_inside(builder, functools.partial(on_item, 0, add), lane)
            )
        else:
            total = reductions.in_order(builder, name, functools.partial(over, first, 0))
        return values.less(0, total) if is_logical else total

    @contextmanager
    def only_if(self, tests: Sequence[ast.expr]) -> Iterator[bool]:
        if not tests:
            yield True
        elif (condition := values.truth(self.visit(tests[0]))) is False:
            yield False
        else:
            with self.builder.when(condition), self.only_if(tests[1:]) as is_possible:
                yield is_possible

    def visit_Call(self, node: ast.Call) -> Any:
        function = self.visit(node.func)
        is_known = isinstance(function, Hashable) and not isinstance(function, Expr) and function in INTRINSICS
        if isinstance(function, FunctionType | BuiltinFunctionType) and function in SPECIAL_FORMS:
            return SPECIAL_FORMS[function](self, node)
        if not is_known:
            foreign.refuse_function(function)
        match node.args, node.keywords:
            case [ast.GeneratorExp() as generator], [] if is_known and function in _REDUCTIONS:
                return self._reduce(function, generator)
        if not all(names := [keyword.arg or "" for keyword in node.keywords]):
            raise Mistake("a kernel cannot pass **keywords")
        given = self.visit_all([*node.args, *(keyword.value for keyword in node.keywords)])
        count = len(given) - len(names)
        arguments, keywords = given[:count], dict(zip(names, given[count:], strict=True))
        if is_known and tiles.has_tile(arguments):
            return tiles.call(self.builder, function, arguments, keywords)
        if is_known:
            return INTRINSICS[function](self.builder, *arguments, **keywords)
        return self.call(function, arguments, keywords)

    def call(self, function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if isinstance(function, tiles.Method):
            return function.run(*arguments, **keywords)
        if isinstance(function, Helper):
            return self.inline(function, arguments, keywords)
        is_of_mapping = isinstance(getattr(function, "__self__", None), TaskMapping)
        if is_of_mapping or any(function is f for f in _ON_TUPLES):
            if function is not isinstance and any(isinstance(given, View | loops.Loop) for given in arguments):
                raise Mistake(f"{function.__name__} needs a length that is known at compile time; loop over a range")
            result = function(*self.builder.settled("argument", arguments), **keywords)
            if is_of_mapping:
                return self.builder.with_safe_divisions(result)
            return self.unpacked(result) if isinstance(result, Iterator) else result
        refuse_impure(function)
        if _is_python((*arguments, *keywords.values())) and not isinstance(function, Expr | View):
            try:
                return self.scopes.reads.call(functools.partial(function, *arguments, **keywords))
            except OutsideKernel:
                pass
        if isinstance(function, functools.partial):
            given = values.plain((*function.args, *arguments))
            return self.call(function.func, given, {**function.keywords, **keywords})
        if isinstance(function, MethodType):
            function, arguments = function.__func__, (function.__self__, *arguments)
        if not isinstance(function, FunctionType) or re.match(r"(torch|numpy)\b", str(function.__module__)):
            name = getattr(function, "__name__", values.describe(function))
            raise Mistake(f"a kernel cannot call {name} on run-time values; it has `math`, and your own functions")
        self.scopes.reads.read((function, "code"), lambda: function.__code__)
        return self.inline(Helper.of(function), arguments, keywords)
