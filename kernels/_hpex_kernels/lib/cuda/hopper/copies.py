"""Bulk copies between global and shared memory. One thread starts each, and the copy engine (TMA) does the rest."""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.lang import asm, f32, i32, meta, u8, u32, void_p

from _hpex_kernels.lib.cuda.hopper.roles import fenced
from _hpex_kernels.lib.cuda.shared_tile import SharedTile, shared_address
from _hpex_kernels.lib.launch import TensorMap
from _hpex_kernels.lib.script import script, unrolled

_TO_SHARED, _TO_GLOBAL = "shared::cluster.global.mbarrier::complete_tx::bytes", "global.shared::cta.bulk_group"
_LOAD_RUN = f"cp.async.bulk.{_TO_SHARED} [%0], [%1], %2, [%3];"
_ADD_RUN = f"cp.reduce.async.bulk.{_TO_GLOBAL}.add.f32 [%0], [%1], %2;"

commit_stores = fenced("cp.async.bulk.commit_group;")
await_stores = fenced("cp.async.bulk.wait_group.read 0;")
"""Returns when the thread's committed stores have read their shared memory. A block must not end before."""


@script
def prefetch_map(tensor_map: ~u8):
    asm("prefetch.tensormap [%0];", inputs=[tensor_map], is_volatile=True)


@script
def load_run(start: i32, source: void_p, size: i32, barrier: u32):
    """Whole, aligned chunks."""
    target: u32 = shared_address(start)
    asm(_LOAD_RUN, inputs=[target, source, size, barrier], is_volatile=True, memory_fence=True)


@script
def add_run(target: ~f32, start: i32, size: i32):
    """Adds floats from shared memory to global memory, each atomically. It counts as a store."""
    source: u32 = shared_address(start)
    asm(_ADD_RUN, inputs=[target, source, size], is_volatile=True, memory_fence=True)


class TileCopy:
    """Moves a shared tile, a panel at a time. Its start must be a multiple of eight rows of a panel.

    `load(start, tensor_map, barrier, column, row, *outer)` always brings `tile.bytes`, with zeros for what lies outside
    the tensor. `store(tensor_map, start, column, row, *outer)` leaves that part out.
    """

    def __init__(self, tile: SharedTile, rank: int):
        self._tile, self._box = tile, [tile.pitch // tile.item_bytes, tile.rows, *[1] * (rank - 2)]
        panel_bytes, panel_columns, Outer = tile.rows * tile.pitch, self._box[0], meta.types([i32] * (rank - 1))
        corner = ", ".join(f"%{axis}" for axis in range(rank))
        box, place = f"[%{rank}, {{{corner}}}]", f"[%{rank + 1}]"
        load_box = f"cp.async.bulk.tensor.{rank}d.{_TO_SHARED} {place}, {box}, [%{rank + 2}];"
        store_box = f"cp.async.bulk.tensor.{rank}d.{_TO_GLOBAL} {box}, {place};"

        def operands(tensor_map: Expr, start: Expr, panel: Expr, column: Expr, outer: list[Expr], *rest: Expr):
            return [
                column + panel * panel_columns,
                *outer,
                tensor_map,
                shared_address(start + panel * panel_bytes),
                *rest,
            ]

        @script
        def load(start: i32, tensor_map: ~u8, barrier: u32, column: i32, outer: Outer):
            for panel in unrolled(tile.panels):
                inputs = operands(tensor_map, start, panel, column, outer, barrier)
                asm(load_box, inputs=inputs, is_volatile=True, memory_fence=True)

        @script
        def store(tensor_map: ~u8, start: i32, column: i32, outer: Outer):
            for panel in unrolled(tile.panels):
                inputs = operands(tensor_map, start, panel, column, outer)
                asm(store_box, inputs=inputs, is_volatile=True, memory_fence=True)

        self.load, self.store = load, store

    def map_of(self, tensor: Expr, sizes: Sequence[Expr], strides: Sequence[Expr]) -> TensorMap:
        """Sizes start with the columns, and strides, which are in items, with that of the rows."""
        item_bytes = self._tile.item_bytes
        return TensorMap(tensor, sizes, [item_bytes, *(stride * item_bytes for stride in strides)], self._box)
