"""A block's copies between global memory and a `SharedTile`.

Each takes the `rows` and `columns` that exist in global memory and touches no others. Loads put zeros in their place.
With `aligned`, global rows are whole chunks at multiples of 16 bytes, and a load is visible to the block only after
`commit_copies`, a wait and a barrier. Without it, elements move one at a time.
"""

from collections.abc import Callable
from typing import Any

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.ir.mapping import TaskMapping
from hidet.lang import asm, cast, i32, i64, meta, repeat, spatial, u32, void_p

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, THREAD, SharedTile, shared_address, shared_at
from _hpex_kernels.lib.script import script, unrolled


@script
def copy_chunk(offset: i32, source: void_p, exists: bool):
    """Reads nothing unless the chunk exists."""
    target: u32 = shared_address(offset)
    size = if_then_else(exists, CHUNK, 0)
    instruction = "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
    asm(instruction, inputs=[target, source, size], is_volatile=True, memory_fence=True)


@script
def commit_copies():
    """Closes a group of this thread's copies, which may be empty."""
    asm("cp.async.commit_group;", is_volatile=True, memory_fence=True)


def wait_for_copies(groups_left: int):
    """Waits for all of this thread's groups but the latest `groups_left`."""
    return asm(f"cp.async.wait_group {groups_left};", is_volatile=True, memory_fence=True)


def _pieces(tile: SharedTile, threads: int, lanes: int):
    """This thread's (row, piece) pairs, for pieces of `lanes` elements. Rows may run past the tile's last."""
    across = min(tile.pitch // tile.item_bytes // lanes, 32)
    down = threads // across
    turns = repeat(ceil_div(tile.rows, down), tile.width // lanes // across, attrs="u1u")
    return (turns * spatial(down, across)).on(THREAD)


def gatherer(
    tile: SharedTile, threads: int, aligned: bool, row_offset: Callable[..., Expr], layout_type: Any
) -> Function:
    """Loads rows that lie anywhere: at `row_offset(row, *layout)` elements from `source`."""
    lanes, zero = tile.lanes if aligned else 1, tile.item(0)

    @script
    def gather(start: i32, source: tile.pointer, rows: i32, columns: i32, layout: layout_type):
        for row, piece in _pieces(tile, threads, lanes):
            if row < tile.rows:
                column = piece * lanes
                offset, exists = start + tile.any_offset(row, column), row < rows and column < columns
                element = source + row_offset(row, *layout) + column
                if aligned:
                    copy_chunk(offset, element if exists else source, exists)
                else:
                    shared_at(offset, tile.item)[0] = element[0] if exists else zero

    return gather


class Loader:
    """Loads rows that are `stride` elements apart, with few enough instructions and registers for an inner loop.

    `load(start, cursor, rows, columns, stride)` takes the thread's `cursor(source, stride)`, which a loop advances.
    With `aligned`, even a single row's stride must be whole chunks: the missing rows' addresses come from it.
    """

    def __init__(self, tile: SharedTile, threads: int, aligned: bool):
        self._lanes, self._aligned = tile.lanes, aligned
        self._workers = spatial(min(threads // tile.panel_chunks, tile.rows), tile.panel_chunks)
        if aligned:
            self.load = _chunk_loader(tile, threads, self._workers)
        else:
            self.load = gatherer(tile, threads, aligned, lambda row, stride: row * stride, meta.types([i64]))

    def cursor(self, source: Expr, stride: Expr) -> Expr:
        row, chunk = self._workers.map(THREAD)
        return source + row * stride + chunk * self._lanes if self._aligned else source


def _chunk_loader(tile: SharedTile, threads: int, workers: TaskMapping) -> Function:
    down = workers.task_shape[0]
    turns_alike = ceil_div(8, down)  # the swizzle repeats every eight rows, which one warp does not cover

    @script
    def load(start: i32, cursor: tile.pointer, rows: i32, columns: i32, stride: i64):
        if workers.num_workers == threads or workers.num_workers > THREAD:
            row, chunk = workers.map(THREAD)
            for turn in unrolled(tile.rows // down):
                near = turn % turns_alike * down
                for panel in unrolled(tile.panels):
                    more = panel * tile.panel_chunks
                    exists = row < rows - turn * down and chunk * tile.lanes < columns - more * tile.lanes
                    offset = tile.chunk_offset(row + near, chunk, turn * down - near, more)
                    copy_chunk(start + offset, cursor + more * tile.lanes, exists)
                cursor += down * stride

    return load


def storer(tile: SharedTile, threads: int, aligned: bool) -> Function:
    """Stores rows `stride` elements apart. `rows` may exceed the tile's."""
    lanes, unit = (tile.lanes, WORDS[4]) if aligned else (1, tile.item)

    @script
    def store(target: tile.pointer, start: i32, rows: i32, columns: i32, stride: i64):
        for row, piece in _pieces(tile, threads, lanes):
            column = piece * lanes
            if row < tile.rows and row < rows and column < columns:
                cast(target + row * stride + column, ~unit)[0] = shared_at(start + tile.any_offset(row, column), unit)[
                    0
                ]

    return store
