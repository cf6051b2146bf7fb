"""What a tile stands for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hidet.ir.expr import Expr, Var

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._formats import FORMATS, Format

Shape = tuple[int, int]
FLOAT = FORMATS["float32"]
TENSORS = "tensors"
"""Among a tile's sources, this stands for all tensors and arrays, as any two may share memory."""


class Position(NamedTuple):
    """Of one element. On a GPU, the slots say which of the thread's registers hold it."""

    row: Any
    column: Any
    row_slot: Any = 0
    column_slot: Any = 0

    def within(self, shape: Shape) -> "Position":
        """An axis of size 1 is broadcast."""
        row, row_slot = (0, 0) if shape[0] == 1 else (self.row, self.row_slot)
        column, column_slot = (0, 0) if shape[1] == 1 else (self.column, self.column_slot)
        return Position(row, column, row_slot, column_slot)

    def swapped(self) -> "Position":
        return Position(self.column, self.row)


FIRST = Position(0, 0)


@dataclass(frozen=True, eq=False)
class Tile:
    shape: Shape
    format: Format

    @property
    def description(self) -> str:
        return f"a tile of {self.shape[0]} x {self.shape[1]} {self.format.name}"

    @property
    def is_thin(self) -> bool:
        return 1 in self.shape

    @property
    def parts(self) -> tuple["Tile", ...]:
        return ()

    @property
    def sources(self) -> frozenset[object]:
        """What it reads that a later statement could change."""
        return frozenset().union(*(part.sources for part in self.parts))

    def leaves(self) -> list["Tile"]:
        return [leaf for part in self.parts for leaf in part.leaves()] if self.parts else [self]

    def transposed(self) -> "Tile":
        return Transposed(self.shape[::-1], self.format, self)

    def at(self, builder: Builder, position: Position) -> Any:
        """One element, as a number."""
        raise NotImplementedError

    def item(self, builder: Builder, position: Position, form: Format) -> Expr:
        """One element, as it would lie in memory of that format."""
        return form.encode(self.at(builder, position), builder.target)


@dataclass(frozen=True, eq=False)
class Counting(Tile):
    """Each element is its column's number."""

    def at(self, builder: Builder, position: Position) -> Any:
        return builder.declare("column", position.column)


@dataclass(frozen=True, eq=False)
class Transposed(Tile):
    original: Tile

    @property
    def parts(self) -> tuple[Tile, ...]:
        return (self.original,)

    def at(self, builder: Builder, position: Position) -> Any:
        return self.original.at(builder, position.swapped())


@dataclass(frozen=True, eq=False)
class Formula(Tile):
    """A function of numbers, applied to each element of the operands that are tiles."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]

    @property
    def parts(self) -> tuple[Tile, ...]:
        return tuple(operand for operand in self.operands if isinstance(operand, Tile))

    def at(self, builder: Builder, position: Position) -> Any:
        def element(tile: Tile) -> Expr:
            value = tile.at(builder, position.within(tile.shape))
            return value if values.is_rounded_float(value) else builder.declare("element", value)

        return self.function(*(element(each) if isinstance(each, Tile) else each for each in self.operands))


@dataclass(frozen=True, eq=False)
class Converted(Tile):
    """Rounded to its format."""

    original: Tile

    @property
    def parts(self) -> tuple[Tile, ...]:
        return (self.original,)

    def at(self, builder: Builder, position: Position) -> Any:
        return self.format.decode(self.item(builder, position, self.format), builder.target)

    def item(self, builder: Builder, position: Position, form: Format) -> Expr:
        if form is self.format:  # which would otherwise be rounded twice
            return self.original.item(builder, position, form)
        return super().item(builder, position, form)


@dataclass(frozen=True, eq=False)
class Product(Tile):
    """`addend + left @ right`. It has no elements until it is written somewhere, which may be where the addend is."""

    left: Tile
    right: Tile
    addend: Tile | None = None

    @property
    def parts(self) -> tuple[Tile, ...]:
        return (self.left, self.right) if self.addend is None else (self.left, self.right, self.addend)

    @property
    def precision(self) -> Format:
        """The narrowest format that holds both operands exactly. FP8 fits in any."""
        wide = {operand.format for operand in (self.left, self.right) if operand.format.item.nbytes > 1}
        return FLOAT if len(wide) > 1 else wide.pop() if wide else FORMATS["bfloat16"]


@dataclass(frozen=True, eq=False)
class InMemory(Tile):
    def stored_item(self, position: Position) -> Expr:
        raise NotImplementedError

    def at(self, builder: Builder, position: Position) -> Any:
        return self.format.decode(self.stored_item(position), builder.target)

    def item(self, builder: Builder, position: Position, form: Format) -> Expr:
        return self.stored_item(position) if form is self.format else super().item(builder, position, form)


@dataclass(frozen=True, eq=False, kw_only=True)
class Held(Tile):
    """A tile whose elements have been worked out."""

    changes_with: object = None
    """`TENSORS` if it lies in one, and a token of its own if it is a variable's."""

    @property
    def sources(self) -> frozenset[object]:
        return frozenset() if self.changes_with is None else frozenset([self.changes_with])


def broadcast(*tiles: Tile) -> Shape:
    rows, columns = (max(tile.shape[axis] for tile in tiles) for axis in range(2))
    if any(tile.shape[0] not in (1, rows) or tile.shape[1] not in (1, columns) for tile in tiles):
        found = " and ".join(f"{tile.shape[0]} x {tile.shape[1]}" for tile in tiles)
        raise Mistake(f"tiles must have the same size or 1 on each axis, got {found}")
    return rows, columns


def stand_in(tile: Tile) -> Var:
    """For an element, to find out what a function makes of one."""
    return Var("element", values.TYPES[tile.format.kind])
