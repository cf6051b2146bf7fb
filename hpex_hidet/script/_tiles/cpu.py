"""Tiles on the CPU: arrays on the worker's stack, and loops over them that g++ vectorises."""

import dataclasses
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from hidet.ir.expr import Cast, Expr, Var
from hidet.ir.stmt import AssignStmt, BufferStoreStmt, DeclareStmt, IfStmt, SeqStmt
from hidet.ir.type import tensor_type

from _hpex_kernels.lib.cpu.vector import vec
from hpex_hidet.script import _reductions as reductions
from hpex_hidet.script import _values as values
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._formats import Format
from hpex_hidet.script._tiles.machine import Machine, called, format_of_total
from hpex_hidet.script._tiles.tile import FLOAT, TENSORS, Held, InMemory, Position, Product, Shape, Tile
from hpex_hidet.script._tiles.windows import Window

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Hidet's use of `ast`
    from hpex_hidet.script._tiles import cpu_script

MOST_BYTES = 3 << 20
"""Of the 4 MiB of stack that each thread has."""
_IN_LANES = "GCC ivdep", "GCC unroll 1"  # g++ would unroll a short loop first, and then fail to vectorise it
_TERMS_PER_ACCESS = 16  # that a product multiplies in the time that a plain loop takes for one element


@dataclass(frozen=True, eq=False)
class Matrix(Held, InMemory):
    """Dense lines, a `pitch` apart. They are its rows, or if it is transposed its columns."""

    memory: Var
    pitch: Any
    is_transposed: bool

    def transposed(self) -> "Matrix":
        return dataclasses.replace(self, shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def offset(self, position: Position) -> Expr:
        line, item, *_ = position.swapped() if self.is_transposed else position
        return values.convert(int, values.add(values.multiply(line, self.pitch), item))

    def stored_item(self, position: Position) -> Expr:
        return self.memory[self.offset(position)]


def exponential(base: float, power: Any) -> Expr:
    return called(cpu_script.exponential(base), values.convert(float, power))


class Cpu(Machine):
    def _array(self, name: str, form: Format, count: int) -> Var:
        stage = self.builder.stages[-1]
        stage.private_bytes += count * form.item.nbytes
        if stage.private_bytes > MOST_BYTES:
            raise Mistake(
                f"a worker's tiles may have {MOST_BYTES} bytes on the CPU, and need {stage.private_bytes} by here; "
                "use smaller tiles"
            )
        self.builder.emit(DeclareStmt(memory := Var(name, tensor_type(form.item, [count]))))
        return memory

    def _matrix(self, name: str, shape: Shape, form: Format, is_transposed: bool = False) -> Matrix:
        lines, length = shape[::-1] if is_transposed else shape
        pitch = cpu_script.padded_width(length, self.builder.lanes)
        return Matrix(shape, form, self._array(name, form, lines * pitch), pitch, is_transposed)

    def allocate(self, like: Tile, name: str) -> Matrix:
        if like.is_thin:
            is_transposed = like.shape[0] > 1 and not isinstance(like, Product)
        else:
            is_transposed = isinstance(like, Matrix | Window) and like.is_transposed
        return self._matrix(name, like.shape, like.format, is_transposed)

    def _count(self, accesses: int) -> None:
        with self.builder.repeated(accesses):
            self.builder.count_access()

    @contextmanager
    def _each(self, shape: tuple[Any, Any], is_transposed: bool) -> Iterator[Position]:
        lines, length = shape[::-1] if is_transposed else shape
        with self.loop("line", lines) as line, self.loop("item", length, *_IN_LANES) as item:
            yield Position(item, line) if is_transposed else Position(line, item)

    def _each_inside(self, window: Window) -> AbstractContextManager[Position]:
        rows, columns = window.axes
        return self._each((rows.count, columns.count), window.is_transposed or window.shape[1] == 1)

    def _put(self, target: Matrix, position: Position, item: Expr) -> None:
        self.builder.emit(BufferStoreStmt(target.memory, [target.offset(position)], item))

    def _gather(self, target: Matrix, window: Window) -> None:
        with (
            self.builder.when(values.negation(window.is_whole())),
            self._each(target.shape, target.is_transposed) as at,
        ):
            self._put(target, at, target.format.item.zero)
        with self._each_inside(window) as at:
            self._put(target, at, window.inner_item(at))

    def readable(self, tile: Tile) -> Tile:
        """A window is read where it lies, unless it is at an edge or its lines are not dense."""
        if not isinstance(tile, Window):
            return super().readable(tile)
        if tile.is_thin:
            return self.held(tile)
        builder, copy = self.builder, self.allocate(tile, "copy")
        builder.emit(DeclareStmt(start := Var("start", ~tile.format.item), copy.memory))
        pitch, by_rows = builder.declare("pitch", copy.pitch), tile.transposed() if tile.is_transposed else tile
        in_place = [AssignStmt(start, tile.address()), AssignStmt(pitch, values.convert(int, by_rows.axes[0].stride))]
        with builder.block() as gathered:
            self._gather(copy, tile)
        can_stay = values.convert(bool, values.both(tile.is_whole(), by_rows.has_dense_rows()))
        builder.emit(IfStmt(can_stay, SeqStmt(in_place), SeqStmt(gathered)))
        return dataclasses.replace(copy, memory=start, pitch=pitch, changes_with=TENSORS)

    def transposed(self, tile: Tile) -> Tile:
        """A variable is copied first, as `x = x + x.T` would overwrite what it has yet to read."""
        reads_variable = any(source is not TENSORS for source in tile.sources)
        return (self.held(tile) if reads_variable or isinstance(tile, Product) else tile).transposed()

    def fill(self, target: Held, tile: Tile) -> None:
        assert isinstance(target, Matrix)
        self._count(target.shape[0] * target.shape[1])
        if isinstance(tile, Window) and (tile.shape, tile.format) == (target.shape, target.format):
            self._gather(target, tile)
            return
        tile = self.readable(tile)
        with self._each(target.shape, target.is_transposed) as at:
            self._put(target, at, tile.item(self.builder, at.within(tile.shape), target.format))

    def store(self, window: Window, tile: Tile) -> None:
        tile = self.held(tile) if TENSORS in tile.sources else self.readable(tile)
        self._count(window.shape[0] * window.shape[1])
        with self._each_inside(window) as at:
            window.put(self.builder, at, tile.item(self.builder, at.within(tile.shape), window.format))

    def _combine(self, name: str, totals: Matrix, place: Position, term: Any) -> None:
        self._put(totals, place, reductions.combine(name, totals.stored_item(place), term))

    def _totals(self, name: str, form: Format, count: int) -> Matrix:
        totals = self._matrix("totals", (1, count), form)
        with self._each(totals.shape, False) as at:
            self._put(totals, at, reductions._neutral(name, form.kind))
        return totals

    def reduce(self, name: str, tile: Tile, axis: int) -> Tile:
        builder, lanes, form, (rows, columns) = self.builder, self.builder.lanes, format_of_total(tile), tile.shape
        self._count(rows * columns)
        if axis == 0:
            totals = self._totals(name, form, columns)
            with self._each(tile.shape, False) as at:
                self._combine(name, totals, Position(0, at.column), tile.at(builder, at))
            return totals
        totals, (vectors, left_over) = self._matrix("totals", (rows, 1), form, True), divmod(columns, lanes)
        with self.loop("row", rows) as row:
            partial = self._totals(name, form, lanes)
            for first, shape in (0, (vectors, lanes)), (vectors * lanes, (1, left_over)):
                with self._each(shape, False) as (vector, lane, *_):
                    column = values.add(values.add(first, values.multiply(vector, lanes)), lane)
                    self._combine(name, partial, Position(0, lane), tile.at(builder, Position(row, column)))
            if form is FLOAT:
                total = reductions.of_lanes(name, Cast(partial.memory, ~vec)[0])
            else:
                total = values.from_header(f"reduce_array<script::{name.title()}, {lanes}>", int, partial.memory)
            self._put(totals, Position(row, 0), total)
        return totals

    def can_sum_in(self, target: Held) -> bool:
        return isinstance(target, Matrix) and not target.is_transposed

    def _operand(self, tile: Tile, form: Format, needs_rows: bool = False) -> Matrix:
        tile = self.readable(tile)
        is_transposed = isinstance(tile, Matrix) and tile.is_transposed and not needs_rows
        if isinstance(tile, Matrix) and tile.format is form and tile.is_transposed == is_transposed:
            return tile
        self.fill(copy := self._matrix("operand", tile.shape, form, is_transposed), tile)
        return copy

    def multiply(self, target: Held, product: Product) -> None:
        assert isinstance(target, Matrix)
        machine, (rows, columns), depth = self.builder.target, product.shape, product.left.shape[1]
        is_paired = product.precision.name == "bfloat16" and machine.arch == "avx512_bf16" and depth % 2 == 0
        left = self._operand(product.left, product.precision if is_paired else FLOAT, needs_rows=is_paired)
        is_staged_as_is = product.right.format.item.nbytes > 1 and not is_paired
        right = self._operand(product.right, product.right.format if is_staged_as_is else product.precision)
        size, stage = cpu_script.stager(machine, right.format.name, is_paired, depth, columns, right.is_transposed)
        self.run(stage, panels := Cast(self._array("panels", FLOAT, size), ~vec), right.memory, right.pitch)
        sizes = rows, depth, columns
        multiply = cpu_script.multiplier(machine, is_paired, sizes, left.is_transposed, product.addend is not None)
        self.run(multiply, Cast(target.memory, ~vec), left.memory, left.pitch, panels)
        self._count(rows * columns * depth // _TERMS_PER_ACCESS)
