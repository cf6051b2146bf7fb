"""Tiles of tensors: `x[batch, top : top + 64, left : left + 32]`."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from typing import Any, NamedTuple

from hidet.ir import expr
from hidet.ir.dtypes import i32, i64
from hidet.ir.expr import Address, Cast, Expr, TensorElement, Var
from hidet.ir.stmt import BufferStoreStmt, DeclareStmt

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder, Use
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._tiles.tile import FIRST, TENSORS, InMemory, Position
from hpex_hidet.script._views import Span, View, _flat


class Cut(NamedTuple):
    """An index that gives a tile. Two of its items are a `Span`, or None for a new axis.

    A span with no extent runs to the end of its axis.
    """

    items: tuple[Any, ...]

    @classmethod
    def of(cls, builder: Builder, items: tuple[Any, ...]) -> "Cut":
        """With its indices as they are now, so that `+=` stores where it read."""

        def settled(item: Any) -> Any:
            if isinstance(item, Span):
                return item._replace(start=builder.settled("start", item.start))
            return builder.settled("index", item)

        return cls(tuple(map(settled, items)))


class Axis(NamedTuple):
    count: Any
    """How many of the tile's rows or columns are inside the tensor."""
    stride: Any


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
        return values.both(*(values.less(index, axis.count) for index, axis in zip(position, self.axes, strict=False)))

    def is_whole(self) -> Any:
        return self.has(Position(self.shape[0] - 1, self.shape[1] - 1))

    def has_dense_rows(self) -> Any:
        return values.negation(values.subtract(self.axes[1].stride, 1))

    def is_in_runs_of(self, run_bytes: int) -> Any:
        """Whether its rows are dense, and made of whole, aligned runs of that power of two."""
        rows, columns = self.axes
        items = values.convert(int, rows.stride) | values.convert(int, columns.count)
        odd_bytes = (Cast(self.address(), i64) | items * self.format.item.nbytes) & run_bytes - 1
        return values.both(self.has_dense_rows(), values.negation(odd_bytes))

    def _offset(self, position: Position) -> Expr:
        down, across = (values.multiply(index, axis.stride) for index, axis in zip(position, self.axes, strict=False))
        return values.convert(int, values.add(values.add(self.corner, down), across))

    def inner_item(self, position: Position) -> Expr:
        """Of an element that is inside the tensor."""
        return TensorElement(self.view.memory, (self._offset(position),))

    def address(self, position: Position = FIRST) -> Expr:
        return Address(self.inner_item(position))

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


def _in_32_bits(builder: Builder, count: Any) -> Any:
    """That saves a GPU's registers."""
    if not isinstance(count, Expr):
        return count
    builder.emit(DeclareStmt(variable := Var("edge", i32), Cast(count, i32)))
    return variable


def _with_extent(span: Span, size: Any) -> Span:
    if isinstance(span.start, int) and span.start < 0:
        raise Mistake("a tile's slice does not count from the end; write `size - count : size`")
    extent = constant_difference(size, span.start) if span.extent is None else span.extent
    if isinstance(extent, Expr):
        raise Mistake(
            "a tile's extent must be known at compile time, as in `start : start + 64`; "
            "pass a width as a keyword-only parameter"
        )
    if extent < 1:
        raise Mistake(f"a tile's extent must be at least 1, got {extent}")
    return Span(span.start, extent)


def window(builder: Builder, view: View, cut: Cut, use: Use) -> Window:
    items = [*view.taken, *_flat(cut.items)]
    if (count := sum(item is not None for item in items)) != len(view.sizes):
        raise Mistake(f"{view.name} has {len(view.sizes)} axes, got {count} indices")
    indices, extents, strides = list[Any](), list[int](), list[Any]()
    for item in items:
        if item is None:
            extents, strides = [*extents, 1], [*strides, 0]
        elif isinstance(item, Span):
            span = _with_extent(item, view.sizes[axis := len(indices)])
            extents, strides = [*extents, span.extent], [*strides, view.strides[axis]]
            indices.append(span)
        else:
            indices.append(item)
    is_inside, corner, of_spans = dataclasses.replace(view, taken=()).reach(builder, tuple(indices), use)
    left = iter(of_spans)
    rows, columns = (next(left) if item else 1 for item in items if item is None or isinstance(item, Span))
    rows = rows if is_inside is True else values.multiply(is_inside, rows)
    down, across = (
        Axis(_in_32_bits(builder, count), step) for count, step in zip((rows, columns), strides, strict=True)
    )
    # A tensor whose last axis is not dense is most often a transposed one.
    is_transposed = isinstance(items[-1], Span) and not (isinstance(across.stride, int) and across.stride == 1)
    offset = builder.settled("corner", values.plain(corner.indices[0]))
    return Window((extents[0], extents[1]), view.format, view, offset, (down, across), is_transposed)
