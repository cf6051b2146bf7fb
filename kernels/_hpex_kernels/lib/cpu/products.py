"""Matrix products from small tiles that stay in registers.

Operands are staged as 32-bit words, typed `f32`. A word is one float32, or, where the CPU can multiply them
directly, two bfloat16 values that are neighbours along the axis being summed.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32, grid, i32, i64, register_tensor, u16

from _hpex_kernels.kernel import Dtype, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements, partial_loader
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.transpose import transposer
from _hpex_kernels.lib.cpu.vector import pin, splat, vec
from _hpex_kernels.lib.script import primitive, script

_load_pairs = primitive("load_pairs", [~u16], vec, "*(vec *)a")
_pair_up = primitive("pair_up", [vec, vec], vec, "(vec)((words)a >> 16 | (words)b)")  # of two widened bfloat16s
_add_pair_products = primitive("add_pair_products", [vec, vec, vec], vec, "vdpbf16ps(a, b, c)")


class Words:
    """Reads a dtype as words, and multiplies them."""

    def __init__(self, dtype: Dtype, target: Target):
        self.lanes, self.elements = target.lanes, Elements(dtype, target.lanes)
        self.paired = dtype == "bfloat16" and target.arch == "avx512_bf16"
        self.items = 2 if self.paired else 1
        self.vector_items = self.items * self.lanes
        self.load = partial_loader(_load_pairs, u16, self.vector_items) if self.paired else self.elements.load
        self.computed = Elements("bfloat16" if self.paired else "float32", self.lanes)
        """Stores float32 results as words, to be the left operand of a further product."""

    def vectors(self, items: int) -> int:
        return ceil_div(items, self.vector_items)

    def multiply_add(self, sums: Expr, a: Expr, b: Expr) -> Expr:
        return _add_pair_products(sums, a, b) if self.paired else sums + a * b

    def row_stager(self, width: int) -> Function:
        """A function that copies one row as whole vectors of words, padded with zeros."""
        vectors, step = self.vectors(width), self.vector_items

        @script
        def stage_row(staged: ~vec, row: self.elements.pointer):
            for i in range(vectors):
                staged[i] = self.load(row + i * step, width - i * step)

        return stage_row

    def transposed_stager(self, width: int, vectors: int) -> Function:
        """A function that stages `count` rows as right operands for a sum along each row.

        Each panel is `[words of a row, vectors]`, and a lane is one row. Missing rows are zeros.
        """
        lanes, step, squares, transpose = self.lanes, self.vector_items, self.vectors(width), transposer(self.lanes)

        @script
        def stage_transposed(panels: ~vec, rows: self.elements.pointer, stride: i64, count: i32):
            for strip in range(ceil_div(count, vectors * lanes) * vectors):
                panel = panels + strip // vectors * (squares * lanes * vectors) + strip % vectors
                for column in range(squares):
                    square = register_tensor(vec, [lanes])
                    for i in in_registers(lanes):
                        square[i] = splat(0.0)
                        if strip * lanes + i < count:
                            square[i] = self.load(
                                rows + (strip * lanes + i) * stride + column * step, width - column * step
                            )
                    transpose(square)
                    for i in in_registers(lanes):
                        panel[(column * lanes + i) * vectors] = square[i]

        return stage_transposed

    def panel_stager(self, width: int, vectors: int, capacity: int) -> Function:
        """A function that stages `count` rows as right operands for a sum across the rows, and zeros up to `padded`.

        Each panel is `[capacity in words, vectors]`, and a lane is one column.
        """
        lanes, items, panel_count = self.lanes, self.items, ceil_div(width, vectors * self.lanes)

        @script
        def load_or_zero(rows: self.elements.pointer, stride: i64, count: i32, row: i32, column: i32) -> vec:
            if row < count:
                return self.elements.load(rows + row * stride + column, width - column)
            return splat(0.0)

        @script
        def stage_panels(panels: ~vec, rows: self.elements.pointer, stride: i64, count: i32, padded: i32):
            for word in range(padded // items):
                for panel in range(panel_count):
                    for j in in_registers(vectors):
                        column = (panel * vectors + j) * lanes
                        staged = load_or_zero(rows, stride, count, word * items, column)
                        if self.paired:
                            staged = _pair_up(staged, load_or_zero(rows, stride, count, word * items + 1, column))
                        panels[(panel * (capacity // items) + word) * vectors + j] = staged

        return stage_panels

    def multiplier(self, rows: int, vectors: int, row_words: int) -> Function:
        """A function for `tile = left @ panel`, over `depth` words. Rows of `left` are `row_words` apart."""

        @script
        def multiply(tile: vec[rows, vectors], left: ~f32, panel: ~vec, depth: i32):
            right = register_tensor(vec, [vectors])
            for i, j in in_registers(rows, vectors):
                tile[i, j] = splat(0.0)
            for word in grid(depth, attrs="u4"):
                for j in in_registers(vectors):
                    right[j] = pin(panel[word * vectors + j])
                for i, j in in_registers(rows, vectors):
                    tile[i, j] = self.multiply_add(tile[i, j], splat(left[i * row_words + word]), right[j])

        return multiply
