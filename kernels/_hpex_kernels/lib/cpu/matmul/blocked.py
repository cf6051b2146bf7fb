"""The product of many rows.

For each stretch of the sum, the left operand's rows are staged in the second cache. The right operand follows a group
of columns at a time, as panels that fit the first. While tiles multiply one group they prefetch the next.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u32

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.matmul.operands import Operand, Reader
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS, stager
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP, Tiling
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.vector import prefetch, splat, vec
from _hpex_kernels.lib.script import script, smaller

_TURN = 8  # the words that a tile multiplies between two prefetches
_FRACTION_BITS = 12  # of the position of the prefetches, which moves just fast enough to cover a group


class _Blocks:
    def __init__(self, left: Operand, right: Operand, tiling: Tiling, target: Target):
        self.tiling, self.right_along, lanes = tiling, right.along, target.lanes
        self.words = Words("bfloat16" if left.fits_bfloat16 and right.fits_bfloat16 else "float32", target)
        self.left, self.right = Reader(left.dtype, lanes), Reader(right.dtype, lanes)
        self.stretch = tiling.depth * self.words.items
        self.left_pitch = (tiling.depth + 16) // lanes  # an odd count of cache lines, so that rows share no set
        self.heights = [ceil_div(tiling.tile_rows * thirds, 3) for thirds in (1, 2, 3)]  # for the last rows

    def place_left(self, row: Expr, vector: Expr) -> Expr:
        return row * self.left_pitch + vector

    def place_right(self, word: Expr, vector: Expr) -> Expr:
        vectors = self.tiling.tile_vectors
        return (vector // vectors * self.tiling.depth + word) * vectors + vector % vectors

    def tile_adder(self, rows: int) -> Function:
        lanes, vectors, gain = self.words.lanes, self.tiling.tile_vectors, self.left.gain * self.right.gain
        multiply = self.words.multiplier(rows, vectors, self.left_pitch * lanes, adds=True)
        prefetch_piece = self.right.prefetcher(GROUP)  # a group is `stretch` such pieces, whichever way it is stored
        line_pieces = u32(self.stretch // GROUP if self.right_along else 1)

        @out_of_line
        @script
        def add_tile(
            sums: ~vec,
            pitch: i32,
            strip: ~vec,
            panel: ~vec,
            turns: i32,
            ahead: self.right.pointer,
            step: i64,
            position: i32,
            pace: i32,
        ):
            """Summing each stretch from zero keeps float32's error from growing with the depth."""
            tile = register_tensor(vec, [rows, vectors])
            for i, j in in_registers(rows, vectors):
                tile[i, j] = splat(0.0)
                if j * lanes % 16 == 0:
                    prefetch(sums + i * pitch + j)
            for turn in range(turns):
                piece = cast(position + turn * pace, u32) >> u32(_FRACTION_BITS)
                prefetch_piece(ahead + piece // line_pieces * step + piece % line_pieces * GROUP)
                factors, words = cast(strip, ~f32) + turn * _TURN, panel + turn * _TURN * vectors
                for word in in_registers(_TURN):
                    multiply(tile, factors + word, words + word * vectors, 1)
            for i, j in in_registers(rows, vectors):
                sums[i * pitch + j] += tile[i, j] * gain

        return add_tile

    def group_adder(self) -> Function:
        rows, vectors = self.tiling.tile_rows, self.tiling.tile_vectors
        tile_columns = vectors * self.words.lanes
        adders = [(low, high, self.tile_adder(high)) for low, high in zip([0, *self.heights], self.heights)]

        @script
        def add_group(
            sums: ~vec,
            pitch: i32,
            strips: ~vec,
            panels: ~vec,
            row_count: i32,
            columns: i32,
            terms: i32,
            ahead: self.right.pointer,
            step: i64,
        ):
            turns = ceil_div(terms, _TURN * self.words.items)
            across, down = ceil_div(columns, tile_columns), ceil_div(row_count, rows)
            pace = smaller((self.stretch << _FRACTION_BITS) // (across * down * turns), i32(1 << _FRACTION_BITS))
            for j in range(across):
                for i in range(down):
                    height = smaller(row_count - i * rows, i32(rows))
                    operands = [strips + self.place_left(i * rows, 0), panels + j * self.tiling.depth * vectors, turns]
                    prefetches = [ahead, step, (j * down + i) * turns * pace, pace]
                    for low, high, add_tile in meta.each(adders):
                        if low < height and height <= high:
                            add_tile(sums + i * rows * pitch + j * vectors, pitch, *operands, *prefetches)

        return add_group


def blocked_adder(left: Operand, right: Operand, tiling: Tiling, target: Target) -> Function:
    """For `Product`. It may add to the rows of `sums` up to a multiple of 4, and to its columns up to a group."""
    blocks = _Blocks(left, right, tiling, target)
    words, stretch, add_group = blocks.words, blocks.stretch, blocks.group_adder()
    tile_columns, turn_terms = tiling.tile_vectors * words.lanes, _TURN * words.items
    if left.along:
        stage_left = stager(left, words, blocks.place_left, transposes=False, line_unit=blocks.heights[0])
    else:
        stage_left = stager(left, words, blocks.place_left, transposes=True)
    if right.along:
        stage_right = stager(right, words, blocks.place_right, transposes=True, line_unit=tile_columns)
    else:
        stage_right = stager(right, words, blocks.place_right, False, line_unit=turn_terms, item_unit=tile_columns)

    @out_of_line
    @script
    def add_blocked(
        sums: ~vec,
        pitch: i32,
        a: blocks.left.pointer,
        a_step: i64,
        picks: ~i32,
        b: blocks.right.pointer,
        b_step: i64,
        rows: i32,
        columns: i32,
        depth: i64,
    ):
        strips = register_tensor(vec, [(tiling.block_rows + 2 * words.lanes) * blocks.left_pitch])
        panels, groups = register_tensor(vec, [tiling.depth * GROUP // words.lanes]), ceil_div(columns, GROUP)
        for part in range(ceil_div(depth, stretch)):
            first = cast(part, i64) * stretch
            terms = cast(smaller(depth - first, i64(stretch)), i32)
            stage_left(strips, left.at(a, a_step, 0, first), a_step, picks, *left.stored(rows, terms))
            for group in range(groups):
                column, width = group * GROUP, smaller(columns - group * GROUP, i32(GROUP))
                stage_right(panels, right.at(b, b_step, column, first), b_step, NO_PICKS, *right.stored(width, terms))
                ahead = right.at(b, b_step, column + GROUP, first)
                if group == groups - 1:
                    ahead = right.at(b, b_step, 0, first + stretch)
                add_group(sums + column // words.lanes, pitch, strips, panels, rows, width, terms, ahead, b_step)

    return add_blocked
