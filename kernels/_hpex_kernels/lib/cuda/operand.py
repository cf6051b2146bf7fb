"""An operand of a block's product, on its way from global memory through a shared tile to the tensor core."""

from typing import NamedTuple

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import f32, i32, i64, meta, register_tensor, spatial, u32

from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cuda.fp8 import pick_bytes
from _hpex_kernels.lib.cuda.mma import as_word, load_matrices, load_transposed
from _hpex_kernels.lib.cuda.shared_tile import THREAD, SharedTile, shared_at
from _hpex_kernels.lib.cuda.tile_copy import Loader, copy_chunk, gatherer
from _hpex_kernels.lib.cuda.warp_tile import ACROSS_FIRST, DOWN_FIRST, LANE, LANE_ROW, ROW_LANES
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.lib.tiling import Tiling


class Operand(NamedTuple):
    """A's rows and B's columns are called lines here, and each has the product's depth."""

    dtype: str
    along_depth: bool
    """Whether a line is dense. If not, neighbouring lines are."""
    aligned: bool = True
    """Whether the dense runs are whole, aligned chunks. If not, elements are loaded one by one, which is slow."""

    @property
    def is_interleaved(self) -> bool:
        """Whether the tensor core gets each 16 lines as the eight even ones and then the eight odd ones."""
        return ITEM_BYTES[self.dtype] == 1 and not self.along_depth

    def tile(self, lines: int, tiling: Tiling) -> SharedTile:
        depth = tiling.depth_bytes // ITEM_BYTES[self.dtype]
        return SharedTile(self.dtype, *((lines, depth) if self.along_depth else (depth, lines)))


def fetcher(operand: Operand, tile: SharedTile, threads: int) -> Function:
    """`fetch(start, source, pitch, lines, term, depth)` starts to load the stage that begins at `term`."""
    loader = Loader(tile, threads, operand.aligned)

    @script
    def fetch(start: i32, source: tile.pointer, pitch: i64, lines: i32, term: i32, depth: i32):
        if operand.along_depth:
            loader.load(start, loader.cursor(source, pitch) + term, lines, depth - term, pitch)
        else:
            loader.load(start, loader.cursor(source, pitch) + term * pitch, depth - term, lines, pitch)

    return fetch


class Gather:
    """Fetches lines that are dense and lie anywhere. There must be at least one.

    `look_up(held, ids, lines)` keeps the thread's share of the lines' numbers in `count` registers.
    """

    def __init__(self, operand: Operand, tile: SharedTile, threads: int):
        down = min(threads // tile.panel_chunks, tile.rows)
        self.count = ceil_div(tile.rows, down)
        row, chunk = spatial(down, tile.panel_chunks).map(THREAD)
        works = down * tile.panel_chunks == threads or down * tile.panel_chunks > THREAD
        layout_type = meta.types([~i32, i32, i64])
        load_apart = gatherer(
            tile, threads, False, lambda at, ids, last, pitch: ids[smaller(at, last)] * pitch, layout_type
        )

        @script
        def look_up(held: ~i32, ids: ~i32, lines: i32):
            for turn in unrolled(self.count):
                held[turn] = ids[smaller(row + turn * down, lines - 1)]

        @script
        def fetch(
            start: i32, source: tile.pointer, pitch: i64, lines: i32, term: i32, depth: i32, ids: ~i32, held: ~i32
        ):
            if not operand.aligned:
                load_apart(start, source + term, lines, depth - term, ids, lines - 1, pitch)
            elif works:
                for turn, panel in unrolled(self.count, tile.panels):
                    line, column = row + turn * down, (panel * tile.panel_chunks + chunk) * tile.lanes
                    offset = tile.chunk_offset(line, chunk, 0, panel * tile.panel_chunks)
                    exists = line < lines and column < depth - term
                    copy_chunk(start + offset, source + held[turn] * pitch + (term + column), exists)

        self.look_up, self.fetch = look_up, fetch


def fragment_loader(operand: Operand, tile: SharedTile, is_a: bool, first_line: Expr, first_step: Expr) -> Function:
    """`load(words, start, line, step)` gives a lane its four words of 16 lines, both counted from the warp's first.

    For B they are two pairs, one for each eight lines.
    """
    row, chunk = DOWN_FIRST if is_a == operand.along_depth else ACROSS_FIRST
    step_terms = 2 * tile.lanes
    first_term = first_step * step_terms

    def word(half: Expr, later: Expr) -> Expr:
        return half + 2 * later if is_a else 2 * half + later

    @script
    def load_along(words: ~u32, start: i32, line: i32, step: i32):
        load_matrices(words, start + tile.chunk_offset(first_line + row, chunk, line, 2 * step, 2 * first_step))

    @script
    def load_halves(words: ~u32, start: i32, line: i32, step: i32):
        chunks = line // tile.lanes, first_line // tile.lanes
        load_transposed(words, start + tile.chunk_offset(first_term + row, chunk, step * step_terms, *chunks))

    @script
    def load_floats(words: ~u32, start: i32, line: i32, step: i32):
        """Odd lanes take their later term first, as neighbouring rows have these lines in the same banks."""
        odd, pair = LANE % 2, register_tensor(u32, [2])
        for half in unrolled(2):
            for turn in unrolled(2):
                term = first_term + 4 * (turn ^ odd) + LANE % ROW_LANES
                offset = tile.offset(term, LANE_ROW, step * step_terms, line + 8 * half, first_line)
                pair[turn] = as_word(shared_at(start + offset, f32)[0])
            for later in unrolled(2):
                words[word(half, later)] = if_then_else(odd == 1, pair[1 - later], pair[later])

    @script
    def load_bytes(words: ~u32, start: i32, line: i32, step: i32):
        """`ldmatrix` transposes pairs of bytes, so a word arrives with two terms of each of two lines.

        Two such matrices hold the four terms that a lane needs. The lanes 2 and 3 of each four find theirs in the
        opposite order, so that the eight rows of a matrix differ modulo 8 and cover every bank.
        """
        later, second, quad, odd = spatial(2, 2, ROW_LANES, 2).map(LANE)
        term = first_term + 16 * later + 4 * quad + 2 * (second ^ quad // 2) + odd
        pairs = register_tensor(u32, [2, 2])
        chunks = line // tile.lanes, first_line // tile.lanes
        load_transposed(pairs, start + tile.chunk_offset(term, 0, step * step_terms, *chunks))
        even_bytes = if_then_else(LANE % ROW_LANES < 2, u32(0x6420), u32(0x2064))
        for i in unrolled(2):
            words[word(0, i)] = pick_bytes(pairs[i, 0], pairs[i, 1], even_bytes)
            words[word(1, i)] = pick_bytes(pairs[i, 0], pairs[i, 1], even_bytes + u32(0x1111))

    return load_along if operand.along_depth else {1: load_bytes, 2: load_halves, 4: load_floats}[tile.item_bytes]
