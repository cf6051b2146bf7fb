"""Matrix products from small tiles that stay in registers.

Operands are staged as 32-bit words, typed `f32`. A word is one float32, or, where the CPU can multiply them
directly, two bfloat16 values that are neighbours along the axis being summed.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, grid, i32, i64, register_tensor, u16

from _hpex_kernels.kernel import Dtype, Target, ceil_div, panel_shape
from _hpex_kernels.lib.cpu.elements import Elements, partial_loader
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.transpose import transposer
from _hpex_kernels.lib.cpu.vector import pin, splat, vec
from _hpex_kernels.lib.script import primitive, script

_load_pairs = primitive("load_pairs", [~u16], vec, "*(vec *)a")
pair_up = primitive("pair_up", [vec, vec], vec, "(vec)((words)a >> 16 | (words)b)")  # of two widened bfloat16s
_round_pair = primitive(
    "round_pair", [vec, vec], vec, "(vec)(vpmovzxwd(vcvtneps2bf16(a)) | vpmovzxwd(vcvtneps2bf16(b)) << 16)"
)
_add_pair_products = primitive("add_pair_products", [vec, vec, vec], vec, "vdpbf16ps(a, b, c)")


class Words:
    """Reads a dtype as words, and multiplies them."""

    def __init__(self, dtype: Dtype, target: Target):
        self._target, self.lanes, self.elements = target, target.lanes, Elements(dtype, target.lanes)
        self.paired = dtype == "bfloat16" and target.arch == "avx512_bf16"
        self.items = 2 if self.paired else 1
        self.vector_items = self.items * self.lanes
        self.load = partial_loader(_load_pairs, u16, self.vector_items) if self.paired else self.elements.load
        self.computed = Elements("bfloat16" if self.paired else "float32", self.lanes)
        """Stores float32 results as words, to be the left operand of a further product."""

    def vectors(self, items: int) -> int:
        return ceil_div(items, self.vector_items)

    def staged(self) -> "Words":
        """For rows that have been staged once."""
        return Words("bfloat16" if self.paired else "float32", self._target)

    def across(self, rows: Expr) -> Expr:
        """The words of `items` rows of float32 results, for a sum across the rows."""
        return _round_pair(rows[0], rows[1]) if self.paired else rows[0]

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

    def multiplier(self, rows: int, vectors: int, row_step: int, word_step: int = 1, adds: bool = False) -> Function:
        """A function for `tile = left @ panel`, or `+=`, over `depth` words. The steps are the strides of `left`."""

        @script
        def multiply(tile: vec[rows, vectors], left: ~f32, panel: ~vec, depth: i32):
            right = register_tensor(vec, [vectors])
            if not adds:
                for i, j in in_registers(rows, vectors):
                    tile[i, j] = splat(0.0)
            for word in grid(depth, attrs="u4"):
                for j in in_registers(vectors):
                    right[j] = pin(panel[word * vectors + j])
                for i, j in in_registers(rows, vectors):
                    tile[i, j] = self.multiply_add(tile[i, j], splat(left[i * row_step + word * word_step]), right[j])

        return multiply


class Panels:
    """Up to `capacity` rows, staged as right operands for a sum across the rows.

    There are `count` panels, each `[capacity in words, vectors]`, in which a lane is one column.
    `stage(panels, rows, stride, count, unit)` copies `count` rows, and adds zeros up to a multiple of `unit`.
    `stage_again(panels, staged, count)` takes rows that a `row_stager` made.
    """

    def __init__(self, words: Words, width: int, most_vectors: int, capacity: int):
        lanes, items, pointer = words.lanes, words.items, words.elements.pointer
        self.count, self.vectors = count, vectors = panel_shape(width, most_vectors, lanes)
        self.row_vectors, self.size = count * vectors, count * vectors * capacity // items
        self._words, self._depth = words, capacity // items

        @script
        def load_or_zero(rows: pointer, stride: i64, count: i32, row: i32, column: i32) -> vec:
            if row < count:
                return words.elements.load(rows + row * stride + column, width - column)
            return splat(0.0)

        @script
        def stage_panels(panels: ~vec, rows: pointer, stride: i64, count: i32, unit: i32):
            for word in range(ceil_div(count, unit) * unit // items):
                for panel in range(self.count):
                    for j in in_registers(vectors):
                        column = (panel * vectors + j) * lanes
                        staged = load_or_zero(rows, stride, count, word * items, column)
                        if words.paired:
                            staged = pair_up(staged, load_or_zero(rows, stride, count, word * items + 1, column))
                        panels[(panel * self._depth + word) * vectors + j] = staged

        @script
        def stage_again(panels: ~vec, staged: ~vec, count: i32):
            stage_panels(panels, cast(staged, pointer), words.vectors(width) * words.vector_items, count, items)

        self.stage, self.stage_again = stage_panels, stage_again

    def multiplier(self, rows: int, row_step: int, word_step: int = 1) -> Function:
        """A function for one panel's tile of `left[:, first:end] @ panels[first:end]`."""
        items, multiply_tile = self._words.items, self._words.multiplier(rows, self.vectors, row_step, word_step)

        @script
        def multiply(tile: vec[rows, self.vectors], left: ~f32, panels: ~vec, panel: i32, first: i32, end: i32):
            right = panels + (panel * self._depth + first // items) * self.vectors
            multiply_tile(tile, left + first // items * word_step, right, (end - first) // items)

        return multiply
