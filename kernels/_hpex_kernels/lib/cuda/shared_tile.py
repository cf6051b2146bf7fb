"""Matrices in dynamic shared memory, laid out so that neither copies nor `ldmatrix` meet a bank conflict."""

import math

from hidet.ir.expr import Expr
from hidet.ir.type import DataType
from hidet.lang import cast, f32, i32, u8, u16, u32
from hidet.lang.cuda import threadIdx

from _hpex_kernels.kernel import ITEM_BYTES
from _hpex_kernels.lib.script import primitive

Index = Expr | int

CHUNK = 16
"""The bytes of one `cp.async`, and of one row that `ldmatrix` reads."""
_LINE = 128  # bytes that cover each bank once
THREAD = threadIdx.x & 1023
"""NVRTC does not know that the index is small and not negative, and would correct each division for its sign."""

_shared_pointer = primitive("shared_pointer", [i32], ~u8, "dynamic_shared + a")
shared_address = primitive("shared_address", [i32], u32, "(uint32_t)__cvta_generic_to_shared(dynamic_shared) + a")
"""What PTX instructions take for a byte offset into dynamic shared memory."""


def shared_at(offset: Index, item: DataType) -> Expr:
    """A pointer to the `item` at a byte offset into dynamic shared memory."""
    return cast(_shared_pointer(offset), ~item)


class SharedTile:
    """The layout of a matrix whose rows are whole chunks. Functions take its place apart, as `start`.

    The matrix is cut into the widest panels, up to 128 bytes a row, which are stored one after another. Within a
    panel each row's chunks are swizzled, so that the same chunk of eight neighbouring rows covers every bank.
    """

    def __init__(self, dtype: str, rows: int, width: int):
        self.dtype, self.rows, self.width = dtype, rows, width
        self.item_bytes = ITEM_BYTES[dtype]
        self.item = {1: u8, 2: u16, 4: f32}[self.item_bytes]
        self.pointer = ~self.item
        self.lanes = CHUNK // self.item_bytes
        self.bytes = rows * width * self.item_bytes
        self.pitch = math.gcd(width * self.item_bytes, _LINE)
        self.panel_chunks = self.pitch // CHUNK
        self.panels = width * self.item_bytes // self.pitch

    def chunk_offset(
        self, row: Expr, chunk: Expr, more_rows: Index = 0, more_chunks: Index = 0, warp_chunk: Index = 0
    ) -> Expr:
        """In bytes, of chunk `warp_chunk + chunk + more_chunks` of row `row + more_rows`.

        Put what depends on the thread in the first two, and what unrolling makes constant in the next two, which then
        become the instruction's immediate offset. `chunk` must lie in the first panel, the three counts of chunks
        must share no bit, and `more_rows` must be a multiple of 8.
        """
        swizzle = row // (_LINE // self.pitch) % self.panel_chunks
        panel, more_chunks = more_chunks // self.panel_chunks, more_chunks % self.panel_chunks
        row, chunk = row + warp_chunk // self.panel_chunks * self.rows, chunk + warp_chunk % self.panel_chunks
        mine = row * self.pitch + (chunk ^ swizzle) * CHUNK
        return (mine ^ more_chunks * CHUNK) + (panel * self.rows + more_rows) * self.pitch

    def offset(
        self, row: Expr, column: Expr, more_rows: Index = 0, more_columns: Index = 0, warp_column: Index = 0
    ) -> Expr:
        """The same for one element. `more_columns` and `warp_column` must be whole chunks."""
        chunks = more_columns // self.lanes, warp_column // self.lanes
        return self.chunk_offset(row, column // self.lanes, more_rows, *chunks) + column % self.lanes * self.item_bytes

    def any_offset(self, row: Expr, column: Expr) -> Expr:
        """For a column of any panel that is known only at run time."""
        within = column % self.lanes
        return self.offset(row, within, 0, column - within)
