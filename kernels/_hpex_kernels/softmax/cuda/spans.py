"""The columns that a block takes, and those of them that are visible.

Chunks keep their places in the row, and so their alignment, whatever its visible span. Those outside the span are
only written, and the two that it cuts have their hidden values replaced.
"""

from hidet.ir.expr import Expr, if_then_else, logical_and
from hidet.lang import cast, f32, i32, i64
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.softmax.masking import Masking

_PART_UNIT = 128  # columns, so that a part has whole cache lines in any dtype


class Parts:
    """The grid. A block takes whole rows if they are held, and otherwise one of the `workers` parts of one."""

    def __init__(self, tile: RowTile):
        self._tile = tile

    def blocks(self, rows: Expr, workers: Expr) -> Expr:
        return ceil_div(rows, self._tile.rows) if self._tile.held else rows * workers

    def summing_blocks(self, rows: Expr, workers: Expr) -> Expr:
        """Of the first stage, which is not launched unless rows are shared."""
        return if_then_else(workers < 2, i64(0), rows * workers)

    def row(self, workers: Expr) -> Expr:
        return blockIdx.x * self._tile.rows + self._tile.row if self._tile.held else blockIdx.x // cast(workers, i32)

    def columns(self, width: Expr, workers: Expr) -> tuple[Expr | int, Expr]:
        """The block's first, and the one after its last."""
        width, workers = cast(width, i32), cast(workers, i32)
        if self._tile.held:
            return 0, width
        part, size = blockIdx.x % workers, ceil_div(width, workers * _PART_UNIT) * _PART_UNIT
        return part * size, smaller((part + 1) * size, width)


class Chunks:
    """What a span, from `first` to before `end`, means for the chunk at a column."""

    def __init__(self, masking: Masking, lanes: int):
        self._has_spans, self._lanes = masking.has_spans, lanes

        @script
        def hide(values: ~f32, column: i32, first: i32, end: i32, fill: f32):
            if masking.has_spans:
                if column < first or column + lanes > end:
                    for i in unrolled(lanes):
                        if column + i < first or column + i >= end:
                            values[i] = fill

        self.hide = hide

    def is_visible(self, column: Expr, first: Expr, end: Expr) -> Expr | bool:
        return logical_and(column + self._lanes > first, column < end) if self._has_spans else True
