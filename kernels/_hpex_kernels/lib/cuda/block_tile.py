"""A matrix of float32 sums that a block's warps divide, and the products of shared tiles that add to it."""

import itertools

from hidet.ir.func import Function
from hidet.lang import f32, i32, register_tensor, repeat, spatial, u32

from _hpex_kernels.lib.cuda.mma import as_word, load_matrices, load_transposed
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import THREAD, SharedTile, shared_at
from _hpex_kernels.lib.cuda.warp_tile import (
    ACROSS_FIRST,
    DOWN_FIRST,
    LANE_COLUMN,
    LANE_ROW,
    ColumnProduct,
    WarpTile,
    pair_column,
    stager,
)
from _hpex_kernels.lib.script import script, unrolled


def _arrangement(rows: int, columns: int, warps: int) -> tuple[int, int]:
    """Warps down and across: as many as can work, with the squarest parts, which take the fewest loads."""
    counts = [1 << power for power in range(warps.bit_length())]
    possible = [
        (down, across)
        for down, across in itertools.product(counts, counts)
        if down * across <= warps and rows % (16 * down) == 0 and columns % (16 * across) == 0
    ]
    return min(possible, key=lambda grid: (-grid[0] * grid[1], rows // grid[0] + columns // grid[1], -grid[0]))


class BlockTile:
    """Each warp that `works` holds one `part`, from its `first_row` and `first_column`.

    If `interleaved`, the warps side by side take turns with groups of 16 columns, so that at any width a part's
    addresses in a swizzled tile differ by constants. Otherwise the width must be a power of two, as `rows` must.
    """

    def __init__(self, rows: int, columns: int, warps: int, interleaved: bool = True):
        down, across = _arrangement(rows, columns, warps)
        self.rows, self.columns = rows, columns
        self.part, self.spread = WarpTile(rows // down, columns // across), across if interleaved else 1
        self.works = down * across == warps or down * across * WARP > THREAD
        row_warp, column_warp = spatial(down, across).map(THREAD // WARP)
        self.first_row = row_warp * self.part.rows
        self.first_column = column_warp * (16 if interleaved else self.part.columns)

    def stager(self, target: SharedTile) -> Function:
        """`stage(start, sums)` rounds the matrix into a shared tile."""
        stage_part = stager(self.part, target, self.first_column, self.spread)

        @script
        def stage(start: i32, sums: self.part.type):
            if self.works:
                stage_part(start, self.first_row, sums)

        return stage

    def operand_stager(self, target: SharedTile) -> Function:
        """The same for the A of a later `product`.

        Of each eight float32 columns, the even ones fill the first chunk and the odd ones the second. That is the
        order in which `ColumnProduct` takes its terms, and in pairs neighbouring rows would meet in the same banks.
        """
        if target.dtype != "float32":
            return self.stager(target)

        @script
        def stage(start: i32, sums: self.part.type):
            if self.works:
                for r, c in self.part.registers():
                    more = 8 * r, pair_column(c // 2, self.spread) + c % 2 * target.lanes
                    offset = target.offset(self.first_row + LANE_ROW, LANE_COLUMN // 2, *more, self.first_column)
                    shared_at(start + offset, f32)[0] = sums[r, c]

        return stage

    def product(self, a: SharedTile, b: SharedTile, transposed: bool) -> Function:
        """`multiply(sums, a_start, b_start)` adds A B, or with `transposed` A^T B. A comes from `operand_stager`."""
        product, is_float = ColumnProduct(self.part, b, self.spread), a.dtype == "float32"
        load_a = self._float_transposer(a) if is_float and transposed else self._matrix_loader(a, transposed)
        steps = repeat(b.rows // product.depth, attrs="u1" if is_float else "u")  # a float32 step is long

        @script
        def multiply(sums: self.part.type, a_start: i32, b_start: i32):
            a_words = register_tensor(u32, product.words_shape)
            if self.works:
                for step in steps.on(0):
                    for i in unrolled(self.part.rows // 16):
                        load_a(~a_words[i, 0], a_start, 16 * i, step * product.depth)
                    product.add_step(sums, a_words, b_start, 0, self.first_column, step)

        return multiply

    def _matrix_loader(self, a: SharedTile, transposed: bool) -> Function:
        row, chunk = ACROSS_FIRST if transposed else DOWN_FIRST

        @script
        def load_a(words: ~u32, start: i32, more_rows: i32, term: i32):
            if transposed:
                offset = a.chunk_offset(row, chunk, term, more_rows // a.lanes, self.first_row // a.lanes)
                load_transposed(words, start + offset)
            else:
                load_matrices(words, start + a.chunk_offset(self.first_row + row, chunk, more_rows, term // a.lanes))

        return load_a

    def _float_transposer(self, a: SharedTile) -> Function:
        """`ldmatrix` cannot transpose words."""
        column = LANE_ROW % 2 * a.lanes + LANE_ROW // 2

        @script
        def load_a(words: ~u32, start: i32, more_rows: i32, term: i32):
            for later, lower in unrolled(2, 2):
                offset = a.offset(LANE_COLUMN + later, column, term, more_rows + 8 * lower, self.first_row)
                words[2 * later + lower] = as_word(shared_at(start + offset, f32)[0])

        return load_a
