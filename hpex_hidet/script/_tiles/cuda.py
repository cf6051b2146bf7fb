"""Tiles on a GPU, where a block is one worker.

A tile that was computed is in registers, always as `mma.sync` leaves its sums, and each warp has whole rows. So
arithmetic needs no communication, a row's reduction is two shuffles, and a product can feed the next from registers.
A tile that was loaded is in shared memory, where `ldmatrix` can read it either way round.
"""

import dataclasses
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from hidet.ir.dtypes import i32
from hidet.ir.expr import Cast, Expr, Var
from hidet.ir.stmt import AssignStmt, BufferStoreStmt, DeclareStmt, IfStmt, SeqStmt
from hidet.ir.type import tensor_type

from _hpex_kernels.kernel import ceil_div, next_power_of_two
from hpex_hidet.script import _reductions as reductions
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._formats import Format
from hpex_hidet.script._loops import WARP
from hpex_hidet.script._tiles.machine import Machine, format_of_total
from hpex_hidet.script._tiles.tile import FLOAT, TENSORS, Converted, Held, InMemory, Position, Product, Shape, Tile
from hpex_hidet.script._tiles.windows import Window

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Hidet's use of `ast`
    from _hpex_kernels.lib.cuda.shared_tile import CHUNK, THREAD, SharedTile, shared_at
    from _hpex_kernels.lib.cuda.tile_copy import commit_copies, wait_for_copies
    from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN, LANE_ROW, ROW_LANES
    from hpex_hidet.script._tiles import cuda_script

USUAL_THREADS = 128
MOST_REGISTERS = 192
"""For one tile, of a thread's 255."""
_SQUARE = 16
_OPERANDS = "float32", "float16", "bfloat16"


def _i32(value: Any) -> Expr:
    return Cast(values.convert(int, value), i32)


def _round_up(size: int, unit: int) -> int:
    return ceil_div(size, unit) * unit


def _spread(shape: Shape) -> Shape:
    """Every thread has a copy of an axis of size 1. In this shape each element has one owner instead."""
    return max(shape[0], 2), max(shape[1], 2)


@dataclass(frozen=True, eq=False)
class Registers(Held):
    """Rows and columns are padded, with any values."""

    array: Var
    slots: Shape

    def slot(self, position: Position) -> Expr:
        return values.convert(int, values.add(values.multiply(position.row_slot, self.slots[1]), position.column_slot))

    def at(self, builder: Builder, position: Position) -> Any:
        return self.array[self.slot(position)]


@dataclass(frozen=True, eq=False)
class Shared(Held, InMemory):
    """Rows and columns are padded with zeros up to a multiple of 16, so that either can be a product's depth."""

    start: int
    layout: SharedTile
    is_transposed: bool

    def transposed(self) -> "Shared":
        return dataclasses.replace(self, shape=self.shape[::-1], is_transposed=not self.is_transposed)

    def stored_item(self, position: Position) -> Expr:
        row, column, *_ = position.swapped() if self.is_transposed else position
        # The last warps may have no rows.
        row, column = (_i32(values.extreme("min", *each)) for each in zip((row, column), self._last(), strict=True))
        return shared_at(self.start + self.layout.any_offset(row, column), self.format.item)[0]

    def _last(self) -> Shape:
        return self.layout.rows - 1, self.layout.width - 1


@dataclass(frozen=True, eq=False)
class _Plain(Held, InMemory):
    """In shared memory, row after row, for the formats that the tensor core does not take."""

    start: int

    def pointer(self) -> Expr:
        return shared_at(self.start, self.format.item)

    def offset(self, position: Position) -> Expr:
        row, column = (values.extreme("min", at, size - 1) for at, size in zip(position, self.shape, strict=False))
        return values.convert(int, values.add(values.multiply(row, self.shape[1]), column))

    def stored_item(self, position: Position) -> Expr:
        return self.pointer()[self.offset(position)]


class Gpu(Machine):
    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.threads = builder.stages[-1].threads
        if self.threads.bit_count() != 1:
            raise Mistake(f"a worker that has tiles needs a power of two of threads, got {self.threads}")
        self.warps = self.threads // WARP

    def _warp_rows(self, rows: int) -> int:
        return max(next_power_of_two(ceil_div(rows, self.warps)), _SQUARE)

    def _warp_shape(self, shape: Shape) -> Shape:
        return self._warp_rows(shape[0]), _round_up(shape[1], _SQUARE)

    def _slots(self, shape: Shape) -> Shape:
        rows, columns = self._warp_shape(shape)
        return 1 if shape[0] == 1 else rows // 8, 1 if shape[1] == 1 else columns // ROW_LANES

    def _position(self, shape: Shape, row_slot: Any, column_slot: Any) -> Position:
        row = THREAD // WARP * self._warp_rows(shape[0]) + LANE_ROW + 8 * _i32(row_slot)
        column = LANE_COLUMN + _i32(column_slot) // 2 * 8 + _i32(column_slot) % 2
        return Position(row, column, row_slot, column_slot).within(shape)

    @contextmanager
    def _unrolled(self, extent: int) -> Iterator[Any]:
        with self.loop("slot", extent, "unroll") as slot:
            yield slot

    @contextmanager
    def _each(self, shape: Shape) -> Iterator[Position]:
        rows, columns = self._slots(shape)
        with self._unrolled(rows) as row_slot, self._unrolled(columns) as column_slot:
            yield self._position(shape, row_slot, column_slot)

    def _is_real(self, shape: Shape, position: Position, axes: Sequence[int] = (0, 1)) -> Any:
        """Whether it is not in the padding."""
        rows, columns = self._warp_shape(shape)
        padded = [axis for axis in axes if shape[axis] != (rows * self.warps, columns)[axis]]
        return values.both(*(values.less(position[axis], shape[axis]) for axis in padded))

    def _registers(self, name: str, shape: Shape, form: Format) -> Registers:
        slots, item = self._slots(shape), values.TYPES[form.kind]
        if (count := slots[0] * slots[1] * ceil_div(item.nbytes, 4)) > MOST_REGISTERS:
            raise Mistake(
                f"on a GPU a tile may take {MOST_REGISTERS} registers a thread, and {shape[0]} x {shape[1]} takes "
                f"{count} with {self.threads} threads; use a smaller tile, or a warp for each 16 rows"
            )
        self.builder.emit(DeclareStmt(array := Var(name, tensor_type(item, [slots[0] * slots[1]]))))
        return Registers(shape, form, array, slots)

    def _put(self, target: Registers, position: Position, value: Any) -> None:
        number = values.convert(target.format.kind, value)
        self.builder.emit(BufferStoreStmt(target.array, [target.slot(position)], number))

    def _first_free_byte(self) -> int:
        stage = self.builder.stages[-1]
        return stage.free_shared.start if stage.free_shared.stop == stage.shared_bytes else stage.shared_bytes

    @contextmanager
    def _scratch(self) -> Iterator[None]:
        """Later tiles may have the shared memory that is reserved in here, as each waits at a barrier to write."""
        stage, start = self.builder.stages[-1], self._first_free_byte()
        yield
        stage.free_shared = range(start, stage.shared_bytes)

    def _reserve(self, count: int) -> int:
        stage, target = self.builder.stages[-1], self.builder.target
        start = _round_up(self._first_free_byte(), 128)
        stage.shared_bytes = max(stage.shared_bytes, _round_up(start + count, CHUNK))
        stage.free_shared = range(start + count, stage.shared_bytes)
        if stage.shared_bytes > target.shared_bytes:
            raise Mistake(
                f"a block has {target.shared_bytes} bytes of shared memory on {target}, and its tiles need "
                f"{stage.shared_bytes} by here; use smaller tiles"
            )
        return start

    def _shared(self, like: Tile, form: Format) -> Shared:
        """Either axis may become the rows of a left operand, so both are padded to whole warps' rows."""
        is_transposed = isinstance(like, Window | Shared) and like.is_transposed
        sizes = [_round_up(size, self._warp_rows(size)) for size in like.shape]
        layout = cuda_script.layout(form.name, *(sizes[::-1] if is_transposed else sizes))
        return Shared(like.shape, form, self._reserve(layout.bytes), layout, is_transposed)

    def allocate(self, like: Tile, name: str) -> Held:
        if isinstance(like, Window | Shared) and like.format.name in _OPERANDS and not like.is_thin:
            return self._shared(like, like.format)
        return self._registers(name, like.shape, like.format)

    def fill(self, target: Held, tile: Tile) -> None:
        if isinstance(target, Shared):
            self._stage([(target, tile)])
            return
        assert isinstance(target, Registers)
        with self._each(target.shape) as at:
            self._put(target, at, tile.at(self.builder, at.within(tile.shape)))

    def _with_zero_padding(self, tile: Tile, form: Format = FLOAT) -> Registers:
        """For `lib/` to round to `form`."""
        tile = tile.original if isinstance(tile, Converted) and tile.format is form else tile
        padded = self._registers("padded", _spread(tile.shape), FLOAT)
        with self._each(padded.shape) as at:
            is_real = self._is_real(tile.shape, at)
            value = tile.at(self.builder, at.within(tile.shape))
            self._put(padded, at, value if is_real is True else values.select(is_real, value, 0.0))
        return padded

    def _copy(self, target: Shared, window: Window) -> None:
        """Of rows that are meant to be dense: by `cp.async` where they are whole, aligned chunks."""
        builder, layout, (rows, columns) = self.builder, target.layout, window.axes
        with builder.block() as by_elements:
            down = max(self.threads // layout.width, 1)
            across = self.threads // down
            with self.loop("turn", ceil_div(layout.rows * layout.width, down * across), "unroll 1") as turn:
                number = _i32(turn) * (down * across) + THREAD
                row, column = number // layout.width, number % layout.width
                with builder.when(values.both(values.less(THREAD, down * across), values.less(row, layout.rows))):
                    place = shared_at(target.start + layout.any_offset(row, column), target.format.item)
                    builder.emit(BufferStoreStmt(place, [i32.zero], window.stored_item(Position(row, column))))
        if not window.view.is_argument:
            builder.statements += by_elements
            return
        with builder.block() as by_chunks:
            load = cuda_script.chunk_loader(layout, self.threads)
            self.run(load, target.start, window.address(), rows.count, columns.count, rows.stride)
        is_aligned = values.convert(bool, window.is_in_runs_of(CHUNK))
        builder.emit(IfStmt(is_aligned, SeqStmt(by_chunks), SeqStmt(by_elements)))

    def _stage(self, pairs: Sequence[tuple[Shared, Tile]]) -> None:
        """Fills tiles of shared memory, all between the same two barriers."""
        copies, computed = list[tuple[Shared, Window]](), list[tuple[Shared, Registers]]()
        for target, tile in pairs:
            if target.is_transposed:
                target, tile = target.transposed(), self.transposed(tile)
            if isinstance(tile, Window) and tile.format is target.format:
                copies.append((target, tile))
            else:
                computed.append((target, self._with_zero_padding(tile, target.format)))
        self.builder.barrier()
        for target, window in copies:
            self._copy(target, window)
        for target, registers in computed:
            self.run(cuda_script.stager(self._warp_shape(target.shape), target.layout), target.start, registers.array)
        if copies:
            self.run(commit_copies)
            self.builder.emit(wait_for_copies(0))
        self.builder.barrier()

    def _in_plain_memory(self, tile: Tile) -> _Plain:
        (rows, columns), form, builder = tile.shape, tile.format, self.builder
        copy = _Plain(tile.shape, form, self._reserve(rows * columns * form.item.nbytes))
        builder.barrier()
        with self._each(_spread(tile.shape)) as at, builder.when(self._is_real(tile.shape, at)):
            item = tile.item(builder, at.within(tile.shape), form)
            builder.emit(BufferStoreStmt(copy.pointer(), [copy.offset(at)], item))
        builder.barrier()
        return copy

    def transposed(self, tile: Tile) -> Tile:
        tile = self.readable(tile)
        if not any(isinstance(leaf, Registers) for leaf in tile.leaves()):
            return tile.transposed()
        if tile.is_thin or tile.format.name not in _OPERANDS:
            return self._in_plain_memory(tile).transposed()
        self._stage([(copy := self._shared(tile, tile.format), tile)])
        return copy.transposed()

    def store(self, window: Window, tile: Tile) -> None:
        builder = self.builder
        if TENSORS in tile.sources or isinstance(tile, Product):
            self.write(copy := self._registers("stored", tile.shape, tile.format), tile)
            tile = copy
        builder.barrier()  # other threads may still be reading what was there
        if window.view.is_argument and window.format.name in _OPERANDS and window.has_dense_rows() is True:
            self._store_pairs(window, tile)
        else:
            with self._each(_spread(window.shape)) as at, builder.when(window.has(at)):
                window.put(builder, at, tile.item(builder, at.within(tile.shape), window.format))
        builder.barrier()

    def _store_pairs(self, window: Window, tile: Tile) -> None:
        """A thread's columns come in pairs of neighbours, and one instruction stores a pair that is aligned."""
        builder, form, shape = self.builder, window.format, _spread(window.shape)
        is_paired = builder.declare("is_paired", window.is_in_runs_of(2 * form.item.nbytes))
        rows, columns = self._slots(shape)
        with self._unrolled(rows) as row_slot, self._unrolled(columns // 2) as number:
            places = [self._position(shape, row_slot, 2 * number + side) for side in range(2)]
            builder.emit(DeclareStmt(pair := Var("pair", tensor_type(FLOAT.item, [2]))))
            for side, at in enumerate(places):
                value = values.convert(float, tile.at(builder, at.within(tile.shape)))
                builder.emit(BufferStoreStmt(pair, [i32(side)], value))
            with builder.block() as together, builder.when(window.has(places[0])):
                self.run(cuda_script.pair_storer(form.name), window.address(places[0]), pair)
            with builder.block() as apart:
                for side, at in enumerate(places):
                    with builder.when(window.has(at)):
                        window.put(builder, at, form.encode(pair[side], builder.target))
            builder.emit(IfStmt(is_paired, SeqStmt(together), SeqStmt(apart)))

    def _across_lanes(self, name: str, total: Var, distances: Sequence[int]) -> None:
        for distance in distances:
            other = values.from_header("shuffle_xor", values.kind(total), total, _i32(distance))
            self.builder.emit(AssignStmt(total, reductions.combine(name, total, self.builder.declare("other", other))))

    def reduce(self, name: str, tile: Tile, axis: int) -> Tile:
        builder, form, shape, slots = self.builder, format_of_total(tile), tile.shape, self._slots(tile.shape)
        totals = self._registers("totals", (shape[0], 1) if axis else (1, shape[1]), form)
        with self._unrolled(slots[1 - axis]) as kept:
            total = builder.declare("total", reductions._neutral(name, form.kind))
            with self._unrolled(slots[axis]) as summed:
                at = self._position(shape, *((kept, summed) if axis else (summed, kept)))
                with builder.when(self._is_real(shape, at, [axis])):
                    builder.emit(AssignStmt(total, reductions.combine(name, total, tile.at(builder, at))))
            self._across_lanes(name, total, (1, 2) if axis else (4, 8, 16))
            self._put(totals, at.within(totals.shape), total)
        if axis == 0 and self.warps > 1:
            with self._scratch():
                self._across_warps(name, totals)
        return totals

    def _across_warps(self, name: str, totals: Registers) -> None:
        builder, columns = self.builder, totals.shape[1]
        start = self._reserve(self.warps * columns * totals.format.item.nbytes)
        of_warps = _Plain((self.warps, columns), totals.format, start)
        builder.barrier()
        with self._each(_spread(totals.shape)) as at:
            is_owner = values.both(
                values.less(at.row_slot, 1), values.less(LANE_ROW, 1), values.less(at.column, columns)
            )
            with builder.when(is_owner):
                place = of_warps.offset(Position(THREAD // WARP, at.column))
                builder.emit(BufferStoreStmt(of_warps.pointer(), [place], totals.at(builder, at.within(totals.shape))))
        builder.barrier()
        with self._each(totals.shape) as at:
            terms = [of_warps.at(builder, Position(warp, at.column)) for warp in range(self.warps)]
            self._put(totals, at, reductions.of_values(name, terms))

    def can_sum_in(self, target: Held) -> bool:
        return isinstance(target, Registers)

    def multiply(self, target: Held, product: Product) -> None:
        assert isinstance(target, Registers)
        sums = self._with_zero_padding(target) if target.is_thin and product.addend else target
        if product.addend is None:
            sums = self._registers("sums", _spread(target.shape), FLOAT) if target.is_thin else target
            with self._each(sums.shape) as at:
                self._put(sums, at, 0.0)
        with self._scratch():
            self._add_product(sums, product)
            if target.is_thin:
                self.fill(target, self._in_plain_memory(sums))

    def _add_product(self, sums: Registers, product: Product) -> None:
        left, form, pairs = product.left, product.precision, list[tuple[Shared, Tile]]()

        def in_shared(tile: Tile) -> Shared:
            if isinstance(tile, Shared) and tile.format is form:
                return tile
            pairs.append((self._shared(tile, form), tile))
            return pairs[-1][0]

        right, shape, depth = in_shared(product.right), self._warp_shape(sums.shape), _round_up(left.shape[1], _SQUARE)
        if isinstance(left, Window | Shared) or right.is_transposed:
            staged = in_shared(left)
            operand: Any = staged.start
            layouts = staged.layout, staged.is_transposed, right.layout, right.is_transposed
            multiply = cuda_script.multiplier(shape, depth, *layouts)
        else:
            operand = self._with_zero_padding(left, form).array
            multiply = cuda_script.chained_multiplier(shape, depth, right.layout)
        if pairs:
            self._stage(pairs)
        with self.builder.when(
            sums.shape[0] > shape[0] * (self.warps - 1) or THREAD // WARP * shape[0] < sums.shape[0]
        ):
            self.run(multiply, sums.array, operand, right.start)
