"""`print`. A worker logs only its numbers, and Python formats them after the launch."""

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy
from hidet.ir.expr import Address, Expr
from hidet.ir.stmt import BufferStoreStmt

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Place
from hpex_hidet.script._effects import PRINTED, RECORDS, ROOM, USED, Line
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._expressions import Expressions
from hpex_hidet.script._intrinsics import SPECIAL_FORMS
from hpex_hidet.script._on_host import as_test
from hpex_hidet.script._views import by_one_thread

Piece = Callable[[Iterator[Any]], Any]
"""Rebuilds a value, taking as many of the line's run-time numbers as it needs."""

_CONVERSIONS: dict[int, Callable[[Any], Any]] = {
    -1: lambda value: value,
    ord("s"): str,
    ord("r"): repr,
    ord("a"): ascii,
}


class _Float32(float):
    def __repr__(self) -> str:
        """With only the digits that it has."""
        return repr(float(str(numpy.float32(self))))


def _next_number(numbers: Iterator[Any]) -> Any:
    return _Float32(number) if isinstance(number := next(numbers), float) else number


class _Pieces:
    """Reads the arguments of one call, and gathers their run-time numbers."""

    def __init__(self, reader: Expressions) -> None:
        self._reader, self.numbers = reader, list[Expr]()

    def of_value(self, value: Any) -> Piece:
        builder = self._reader.builder
        if isinstance(value, tuple):
            items = list(map(self.of_value, value))
            return lambda numbers: tuple(item(numbers) for item in items)
        if hasattr(value, "description"):
            raise Mistake(
                f"print takes numbers, vectors and constants, got {values.describe(value)}; print its elements"
            )
        if not isinstance(value, Expr):
            return lambda numbers: value
        if values.kind(value := builder.settled("shown", value)) is values.Vector:
            lanes = (values.from_header(f"lane_of<{lane}>", float, value) for lane in range(builder.lanes))
            return self.of_value(tuple(lanes))
        self.numbers.append(value)
        return _next_number

    def of_syntax(self, node: ast.expr) -> Piece:
        if isinstance(node, ast.JoinedStr):
            parts = list(map(self.of_syntax, node.values))
            return lambda numbers: "".join(part(numbers) for part in parts)
        if isinstance(node, ast.FormattedValue):
            value, convert = self.of_syntax(node.value), _CONVERSIONS[node.conversion]
            spec = self.of_syntax(node.format_spec or ast.JoinedStr([]))
            return lambda numbers: format(convert(value(numbers)), spec(numbers))
        return self.of_value(self._reader.visit(node))

    def of_arguments(self, node: ast.expr) -> list[Piece]:
        if isinstance(node, ast.Starred):
            return list(map(self.of_value, self._reader.unpacked(self._reader.visit(node.value))))
        return [self.of_syntax(node)]


def _text(pieces: list[Piece], numbers: Iterator[Any], sep: str = " ", end: str = "\n") -> str:
    return sep.join(str(piece(numbers)) for piece in pieces) + end


def _log(builder: Builder, words: list[Expr]) -> None:
    log = builder.effects.log

    def take(counter: int, count: int) -> Expr:
        return values.from_header("fetch_add", int, Address(log[counter]), values.convert(int, count))

    with by_one_thread(builder), builder.when(values.less(take(PRINTED, 1), log[ROOM])):
        start = builder.declare("start", take(USED, len(words)))
        for position, word in enumerate(words, RECORDS):
            builder.emit(BufferStoreStmt(log, [values.add(start, position)], word))


def _as_word(number: Any) -> Expr:
    return values.from_header("word_of", int, number) if values.kind(number) is float else values.convert(int, number)


def _print(reader: Expressions, call: ast.Call) -> None:
    builder, pieces = reader.builder, _Pieces(reader)
    arguments = [piece for node in call.args for piece in pieces.of_arguments(node)]
    options = {keyword.arg or "**": reader.visit(keyword.value) for keyword in call.keywords if keyword.arg != "flush"}
    if not all(name in ("sep", "end") and isinstance(value, str) for name, value in options.items()):
        raise Mistake(f"print's keywords in a kernel are the strings sep and end, got {', '.join(options)}")
    line = Line(list(map(values.kind, pieces.numbers)), functools.partial(_text, arguments, **options))
    line.text(kind(1) for kind in line.kinds)  # so that a bad format is reported here
    if builder.place is Place.HOST:
        numbers = [(values.kind(number), as_test(number, builder.scalars)) for number in pieces.numbers]
        builder.effects.host_lines.append(lambda scalars: line.text(kind(of(scalars)) for kind, of in numbers))
    else:
        _log(builder, list(map(_as_word, [len(builder.effects.lines), *pieces.numbers])))
        builder.effects.lines.append(line)


SPECIAL_FORMS[print] = _print
