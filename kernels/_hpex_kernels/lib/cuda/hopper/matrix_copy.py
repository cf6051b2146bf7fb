"""One tensor map for all the matrices of one shape, wherever they lie: a batch, or the addresses in a table.

Beyond its columns and rows the map has two axes that count bytes from an anchor, in steps of 2^4 and of 2^34. The copy
engine adds up an address modulo 2^64, so they reach what lies before the anchor too. The PTX manual does not promise
that, but Triton's ragged descriptors (`triton.tools.ragged_tma`) rest on it as well, with larger sizes and strides.
"""

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64, u8, u32, u64

from _hpex_kernels.lib.cuda.hopper.copies import TileCopy
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, SharedTile
from _hpex_kernels.lib.launch import TensorMap
from _hpex_kernels.lib.script import script

_STEPS = 1 << 30  # of each axis


def _steps_to(distance: Expr) -> list[Expr]:
    chunks = cast(distance, u64) // u64(CHUNK)
    return [cast(chunks % u64(_STEPS), i32), cast(chunks // u64(_STEPS), i32)]


class MatrixCopy:
    """As `TileCopy`, for the matrix that starts `distance` bytes from the anchor, a multiple of 16."""

    def __init__(self, tile: SharedTile):
        self._copy, self._chunk_items = TileCopy(tile, 4), tile.lanes

        @script
        def load(start: i32, tensor_map: ~u8, barrier: u32, distance: i64, row: i32, column: i32):
            self._copy.load(start, tensor_map, barrier, column, row, *_steps_to(distance))

        @script
        def store(tensor_map: ~u8, start: i32, distance: i64, row: i32, column: i32):
            self._copy.store(tensor_map, start, column, row, *_steps_to(distance))

        self.load, self.store = load, store

    def map_of(self, anchor: Expr, rows: Expr, columns: Expr, stride: Expr) -> TensorMap:
        strides = [stride, self._chunk_items, self._chunk_items * _STEPS]
        return self._copy.map_of(anchor, [columns, rows, _STEPS, _STEPS], strides)
