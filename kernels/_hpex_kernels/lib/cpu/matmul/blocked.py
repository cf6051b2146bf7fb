"""The product of many rows.

For each stretch of the sum, the left operand is staged in the second cache a band of rows at a time. A step multiplies
that band by one group of the right operand's columns, which the first band stages as panels and the others find there.
While its tiles multiply, a step prefetches all that the next one will touch.
"""

from typing import Any, NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64, meta, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.matmul import lookahead
from _hpex_kernels.lib.cpu.matmul.operands import Operand, Reader
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS, stager
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP, Tiling
from _hpex_kernels.lib.cpu.products import Words
from _hpex_kernels.lib.cpu.vector import pin, splat, vec
from _hpex_kernels.lib.script import larger, primitive, script, smaller

_TURN = 8  # the words that a tile multiplies between two rounds of prefetches
_STRETCH_UNIT = 64  # terms, so that every stretch starts on a cache line

_add_product = primitive("add_product_in_place", [vec, vec, vec], vec, "vfmadd231ps(a, b, c)")


class Epilogue(NamedTuple):
    """`finish(sums, pitch, top, first, rows, columns, *context)` takes a block of a task's sums once it is complete.

    The context starts with the task's corner of the output, and the step between its rows.
    """

    context: Any
    finish: Function
    item_bytes: int


def context_of(epilogue: Epilogue | None) -> Any:
    return epilogue.context if epilogue else meta.types([])


class _Blocks:
    def __init__(self, left: Operand, right: Operand, tiling: Tiling, target: Target):
        self.tiling, lanes = tiling, target.lanes
        self.words = Words("bfloat16" if left.fits_bfloat16 and right.fits_bfloat16 else "float32", target)
        self.left, self.right = Reader(left.dtype, lanes), Reader(right.dtype, lanes)
        self.left_pitch = (tiling.depth + 16) // lanes  # an odd count of cache lines, so that rows share no set
        self.heights = [ceil_div(tiling.tile_rows * thirds, 3) for thirds in (1, 2, 3)]  # for the last rows

    def place_left(self, row: Expr, vector: Expr) -> Expr:
        return row * self.left_pitch + vector

    def place_right(self, word: Expr, vector: Expr) -> Expr:
        vectors = self.tiling.tile_vectors
        return (vector // vectors * self.tiling.depth + word) * vectors + vector % vectors

    def tile_adder(self, rows: int) -> Function:
        lanes, vectors, gain = self.words.lanes, self.tiling.tile_vectors, self.left.gain * self.right.gain
        row_step = self.left_pitch * lanes
        multiply_add = self.words.multiply_add if self.words.paired else _add_product

        @script
        def multiply(tile: vec[rows, vectors], factors: ~f32, words: ~vec):
            right = register_tensor(vec, [vectors])
            for j in in_registers(vectors):
                right[j] = pin(words[j])
            for i in in_registers(rows):
                factor = splat(factors[i * row_step])
                for j in in_registers(vectors):
                    tile[i, j] = multiply_add(tile[i, j], factor, right[j])

        @out_of_line
        @script
        def add_tile(sums: ~vec, pitch: i32, adds: bool, strip: ~vec, panel: ~vec, turns: i32, queue: ~i64):
            """Summing each stretch from zero keeps float32's error from growing with the depth."""
            tile = register_tensor(vec, [rows, vectors])
            for i, j in in_registers(rows, vectors):
                tile[i, j] = splat(0.0)
            for turn in range(turns):
                lookahead.advance(queue)
                factors, words = cast(strip, ~f32) + turn * _TURN, panel + turn * _TURN * vectors
                for word in in_registers(_TURN):
                    multiply(tile, factors + word, words + word * vectors)
            if adds:
                for i, j in in_registers(rows, vectors):
                    sums[i * pitch + j] += tile[i, j] * gain
            else:
                for i, j in in_registers(rows, vectors):
                    sums[i * pitch + j] = tile[i, j] * gain

        return add_tile

    def group_adder(self) -> Function:
        rows, vectors = self.tiling.tile_rows, self.tiling.tile_vectors
        tile_columns = vectors * self.words.lanes
        adders = [(low, high, self.tile_adder(high)) for low, high in zip([0, *self.heights], self.heights)]

        @script
        def add_group(
            sums: ~vec,
            pitch: i32,
            adds: bool,
            strips: ~vec,
            panels: ~vec,
            row_count: i32,
            columns: i32,
            terms: i32,
            queue: ~i64,
        ):
            turns = ceil_div(terms, _TURN * self.words.items)
            across, down = ceil_div(columns, tile_columns), ceil_div(row_count, rows)
            lookahead.spread(queue, across * down * turns)
            for j in range(across):
                for i in range(down):
                    height = smaller(row_count - i * rows, i32(rows))
                    operands = [strips + self.place_left(i * rows, 0), panels + j * self.tiling.depth * vectors]
                    for low, high, add_tile in meta.each(adders):
                        if low < height and height <= high:
                            add_tile(sums + i * rows * pitch + j * vectors, pitch, adds, *operands, turns, queue)

        return add_group

    def stagers(self, left: Operand, right: Operand) -> tuple[Function, Function]:
        words, tile_columns = self.words, self.tiling.tile_vectors * self.words.lanes
        if left.along:
            stage_left = stager(left, words, self.place_left, transposes=False, line_unit=self.heights[0])
        else:
            stage_left = stager(left, words, self.place_left, transposes=True)
        if right.along:
            return stage_left, stager(right, words, self.place_right, transposes=True, line_unit=tile_columns)
        units = {"line_unit": _TURN * words.items, "item_unit": tile_columns}
        return stage_left, stager(right, words, self.place_right, transposes=False, **units)


def _share_pusher(reader: Reader) -> Function:
    @script
    def push_share(queue: ~i64, start: reader.pointer, step: i64, lines: i32, count: i32, share: i32, shares: i32):
        first, end = lines * share // shares, lines * (share + 1) // shares
        lookahead.push(queue, start + first * step, step, end - first, count, reader.item.nbytes)

    return push_share


def blocked_adder(left: Operand, right: Operand, tiling: Tiling, target: Target, epilogue: Epilogue | None) -> Function:
    """For `Product`. It may write the rows of `sums` up to a multiple of 4, and its columns up to a group.

    Only with an epilogue may a task have several bands, and then no picks and at most `block_columns`.
    """
    blocks, lanes, finishes = _Blocks(left, right, tiling, target), target.lanes, epilogue is not None
    (stage_left, stage_right), add_group = blocks.stagers(left, right), blocks.group_adder()
    push_left, push_right = _share_pusher(blocks.left), _share_pusher(blocks.right)
    band_rows, longest, group_size = tiling.block_rows, tiling.depth * blocks.words.items, tiling.depth * GROUP // lanes
    kept_groups = tiling.block_columns // GROUP if finishes else 1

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
        context: context_of(epilogue),
    ):
        strips = register_tensor(vec, [(band_rows + 2 * lanes) * blocks.left_pitch])
        panels, queue = register_tensor(vec, [kept_groups * group_size]), register_tensor(i64, [lookahead.SIZE])
        parts = cast(larger(ceil_div(depth, longest), i64(1)), i32)
        stretch = cast(ceil_div(ceil_div(depth, parts), _STRETCH_UNIT) * _STRETCH_UNIT, i32)
        bands, groups = ceil_div(rows, band_rows), ceil_div(columns, GROUP)
        panels_step = group_size if bands > 1 else 0
        for pass_ in range(parts * bands):
            first, top = cast(pass_ // bands, i64) * stretch, pass_ % bands * band_rows
            terms, height = cast(smaller(depth - first, cast(stretch, i64)), i32), smaller(rows - top, i32(band_rows))
            next_first, next_top = cast((pass_ + 1) // bands, i64) * stretch, (pass_ + 1) % bands * band_rows
            next_terms = cast(smaller(depth - next_first, cast(stretch, i64)), i32)
            next_height, is_last = smaller(rows - next_top, i32(band_rows)), first + stretch >= depth
            stage_left(strips, left.at(a, a_step, top, first), a_step, picks, *left.stored(height, terms))
            for group in range(groups):
                column, width = group * GROUP, smaller(columns - group * GROUP, i32(GROUP))
                own_panels, own_sums = ~panels[group * panels_step], sums + top * pitch + column // lanes
                if finishes and parts == 1:
                    own_sums = sums
                if top == 0:
                    stage_right(
                        own_panels, right.at(b, b_step, column, first), b_step, NO_PICKS, *right.stored(width, terms)
                    )

                lookahead.clear(queue)
                ahead, ahead_first, ahead_terms, ahead_top = group + 1, first, terms, top
                if ahead == groups:
                    ahead, ahead_first, ahead_terms, ahead_top = 0, next_first, next_terms, next_top
                if ahead_top == 0:
                    sizes = right.stored(smaller(columns - ahead * GROUP, i32(GROUP)), ahead_terms)
                    push_right(queue, right.at(b, b_step, ahead * GROUP, ahead_first), b_step, *sizes, 0, 1)
                if cast(picks, i64) == 0:
                    next_band = left.at(a, a_step, next_top, next_first)
                    push_left(queue, next_band, a_step, *left.stored(next_height, next_terms), group, groups)
                if finishes:
                    if is_last:
                        corner = context[0] + top * context[1] + column
                        lookahead.push(queue, corner, context[1], height, width, epilogue.item_bytes)
                if parts > 1 or not finishes:
                    lookahead.push(queue, own_sums, pitch * lanes, height, width, 4)

                add_group(own_sums, pitch, first > 0, strips, own_panels, height, width, terms, queue)
                if finishes:
                    if is_last:
                        epilogue.finish(own_sums, pitch, top, column, height, width, *context)

    return add_blocked
