"""What the CPU and a GPU have in common as they work tiles out."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hidet.ir.dtypes import i64
from hidet.ir.expr import Expr, Var, convert
from hidet.ir.func import Function
from hidet.ir.stmt import BlackBoxStmt, EvaluateStmt, ForStmt, ForStmtAttr, SeqStmt

from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._formats import Format, call_library, format_of
from hpex_hidet.script._tiles.tile import Held, Product, Tile
from hpex_hidet.script._tiles.windows import Window


def called(function: Function, *arguments: Any) -> Expr:
    return call_library(function, *map(convert, arguments))


def format_of_total(tile: Tile) -> Format:
    return format_of(values.widest(tile.format.kind, int))


class Machine:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder

    def allocate(self, like: Tile, name: str) -> Held:
        """Room for such a tile, with no values yet."""
        raise NotImplementedError

    def fill(self, target: Held, tile: Tile) -> None:
        """From a tile that is no `Product`, and that reads `target` only at the element that it gives."""
        raise NotImplementedError

    def multiply(self, target: Held, product: Product) -> None:
        """Writes the product of two operands that do not read `target`, which holds the addend if there is one."""
        raise NotImplementedError

    def store(self, window: Window, tile: Tile) -> None:
        raise NotImplementedError

    def reduce(self, name: str, tile: Tile, axis: int) -> Tile:
        raise NotImplementedError

    def transposed(self, tile: Tile) -> Tile:
        raise NotImplementedError

    def readable(self, tile: Tile) -> Tile:
        """The same tile, in a form whose elements can be read one by one."""
        return self.held(tile) if isinstance(tile, Product) else tile

    def held(self, tile: Tile, name: str = "tile", is_variable: bool = False) -> Held:
        self.write(target := self.allocate(tile, name), tile)
        return dataclasses.replace(target, changes_with=object()) if is_variable else target

    def write(self, target: Held, tile: Tile) -> None:
        if not isinstance(tile, Product):
            if tile is not target:
                self.fill(target, tile)
        elif target.sources & (tile.left.sources | tile.right.sources) or not self.can_sum_in(target):
            self.fill(target, self.held(tile))
        else:
            if tile.addend is not None:
                self.write(target, tile.addend)
            self.multiply(target, tile)

    def can_sum_in(self, target: Held) -> bool:
        """True of all that `allocate` gives for a product."""
        raise NotImplementedError

    @contextmanager
    def loop(self, name: str, extent: Any, *pragmas: str) -> Iterator[Any]:
        if isinstance(extent, int) and extent == 1:
            yield 0
            return
        with self.builder.block() as body:
            yield (counter := Var(name, i64))
        self.builder.statements += [BlackBoxStmt(f"#pragma {pragma}") for pragma in pragmas]
        self.builder.emit(ForStmt(counter, values.convert(int, extent), SeqStmt(body), attr=ForStmtAttr()))

    def run(self, function: Function, *arguments: Any) -> None:
        self.builder.emit(EvaluateStmt(called(function, *arguments)))
