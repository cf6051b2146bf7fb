"""Tiles of tensors: `x[batch, top : top + 64, left : left + 32]`."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from hidet.ir import expr
from hidet.ir.dtypes import i32
from hidet.ir.expr import Address, Cast, Expr, TensorElement, Var
from hidet.ir.stmt import BufferStoreStmt, DeclareStmt

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._tiles.tile import TENSORS, InMemory, Position
from hpex_hidet.script._views import View


class Span(NamedTuple):
    """The slice `start : start + extent`. With no extent, it runs to the end of its axis."""

    start: Any
    extent: int | None


class Cut(NamedTuple):
    """An index that gives a tile. Two of its items are a `Span`, or None for a new axis."""

    items: tuple[Any, ...]


class Axis(NamedTuple):
    """The tile's rows or columns from `first` up to `end` are inside the tensor."""

    first: Any
    end: Any
    stride: Any

    def has(self, index: Any) -> Any:
        return values.both(values.negation(values.less(index, self.first)), values.less(index, self.end))


@dataclass(frozen=True, eq=False)
class Window(InMemory):
    view: View
    corner: Any
    """The offset of its first element, which may be outside the tensor."""
    axes: tuple[Axis, Axis]
    is_transposed: bool
    """Whether its columns, and not its rows, are the likelier to be dense."""

    @property
    def sources(self) -> frozenset[object]:
        return frozenset([TENSORS])

    def transposed(self) -> "Window":
        flipped: dict[str, Any] = {"shape": self.shape[::-1], "axes": self.axes[::-1]}
        return dataclasses.replace(self, **flipped, is_transposed=not self.is_transposed)

    def has(self, position: Position) -> Any:
        return values.both(self.axes[0].has(position.row), self.axes[1].has(position.column))

    def is_whole(self) -> Any:
        return values.both(self.has(Position(0, 0)), self.has(Position(self.shape[0] - 1, self.shape[1] - 1)))

    def has_dense_rows(self) -> Any:
        return values.negation(values.subtract(self.axes[1].stride, 1))

    def _offset(self, position: Position) -> Expr:
        down, across = (values.multiply(index, axis.stride) for index, axis in zip(position, self.axes, strict=False))
        return values.convert(int, values.add(values.add(self.corner, down), across))

    def inner_item(self, position: Position) -> Expr:
        """Of an element that is inside the tensor."""
        return TensorElement(self.view.memory, (self._offset(position),))

    def address(self) -> Expr:
        return Address(self.inner_item(Position(0, 0)))

    def stored_item(self, position: Position) -> Expr:
        is_inside = values.convert(bool, self.has(position))
        return expr.IfThenElse(is_inside, self.inner_item(position), self.format.item.zero)

    def put(self, builder: Builder, position: Position, item: Expr) -> None:
        builder.emit(BufferStoreStmt(self.view.memory, [self._offset(position)], item))


def _terms(value: Any) -> Counter[tuple[int, ...]]:
    """An int as a polynomial, in whichever of its parts are not sums and products."""
    value, terms = values.plain(value), Counter[tuple[int, ...]]()
    if isinstance(value, int):
        terms[()] = value
    elif isinstance(value, expr.Add | expr.Sub):
        terms = _terms(value.a)
        (terms.update if isinstance(value, expr.Add) else terms.subtract)(_terms(value.b))
    elif isinstance(value, expr.Multiply):
        for left, a in _terms(value.a).items():
            for right, b in _terms(value.b).items():
                terms[tuple(sorted(left + right))] += a * b
    else:
        terms[id(value),] = 1
    return terms


def constant_difference(stop: Any, start: Any) -> Any:
    """`stop - start`, as a Python int if the two share all that varies."""
    terms = _terms(difference := values.subtract(stop, start))
    return difference if any(factor for unknowns, factor in terms.items() if unknowns) else terms[()]


def _count(builder: Builder, value: Any, most: int) -> Any:
    """Clamped, and in 32 bits to save a GPU's registers."""
    count = values.extreme("min", values.extreme("max", value, 0), most)
    if not isinstance(count, Expr):
        return count
    builder.emit(DeclareStmt(variable := Var("edge", i32), Cast(count, i32)))
    return variable


def _extent(span: Span, size: Any) -> int:
    extent = constant_difference(size, span.start) if span.extent is None else span.extent
    if isinstance(extent, Expr):
        raise Mistake(
            "a tile's extent must be known at compile time, as in `start : start + 64`; "
            "pass a width as a keyword-only parameter"
        )
    if extent < 1:
        raise Mistake(f"a tile's extent must be at least 1, got {extent}")
    if isinstance(span.start, int) and span.start + extent <= 0:
        raise Mistake("a tile's slice does not count from the end; write `size - count : size`")
    return extent


def _flat(items: tuple[Any, ...]) -> list[Any]:
    return [part for item in items for part in (_flat(item) if type(item) is tuple else [item])]


def window(builder: Builder, view: View, cut: Cut) -> Window:
    items = [*view.taken, *_flat(cut.items)]
    if (count := sum(item is not None for item in items)) != len(view.sizes):
        raise Mistake(f"{view.name} has {len(view.sizes)} axes, got {count} indices")
    shape, axes, corner, is_inside, axis = list[int](), list[Axis](), 0, True, 0
    for item in items:
        if item is None:
            shape.append(1)
            axes.append(Axis(0, 1, 0))
            continue
        size, stride = view.sizes[axis], view.strides[axis]
        if isinstance(item, Span):
            shape.append(extent := _extent(item, size))
            index = builder.settled("start", item.start)
            first, end = (_count(builder, values.subtract(edge, index), extent) for edge in (0, size))
            axes.append(Axis(first, end, stride))
        else:
            index, is_index_inside = view.checked_index(builder, axis, builder.settled("index", item))
            is_inside = values.both(is_inside, is_index_inside)
        corner, axis = values.add(corner, values.multiply(index, stride)), axis + 1
    rows, columns = axes
    if is_inside is not True:
        rows = rows._replace(end=_count(builder, values.multiply(is_inside, rows.end), shape[0]))
    # A tensor whose last axis is not dense is most often a transposed one.
    is_dense = isinstance(columns.stride, int) and columns.stride == 1
    is_transposed = isinstance(items[-1], Span) and not is_dense
    corner = builder.settled("corner", corner)
    return Window((shape[0], shape[1]), view.format, view, corner, (rows, columns), is_transposed)
