"""A matrix of float32 sums in one warp's registers, and the products that add to it."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, register_tensor, repeat, spatial, u32

from _hpex_kernels.lib.cuda.elements import PACK, WORDS
from _hpex_kernels.lib.cuda.mma import MMA, SHORT_SUM_MMA, as_word, load_matrices, load_transposed
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import THREAD, Index, SharedTile, shared_at
from _hpex_kernels.lib.script import script, unrolled

LANE = THREAD % WARP

ROW_LANES = 4
"""So many neighbouring lanes share each row."""
LANE_ROW, _LANE_PAIR = spatial(8, ROW_LANES).map(LANE)
LANE_COLUMN = 2 * _LANE_PAIR

# The (row, chunk) of a square of 16 rows and two chunks at which a lane points `ldmatrix`. The two mappings
# differ in whether the second matrix lies below the first or beside it.
DOWN_FIRST = (spatial(1, 2) * spatial(16, 1)).map(LANE)
ACROSS_FIRST = (spatial(2, 2) * spatial(8, 1)).map(LANE)


class WarpTile:
    """Both sizes are multiples of 16. A lane's register `[r, c]` holds the sum at `row(r)` and `column(c)`."""

    def __init__(self, rows: int, columns: int):
        self.rows, self.columns = rows, columns
        self.lane_rows, self.lane_columns = rows // 8, columns // ROW_LANES
        self.shape = [self.lane_rows, self.lane_columns]
        self.type = f32[self.lane_rows, self.lane_columns]

        @script
        def clear(sums: self.type):
            for r, c in self.registers():
                sums[r, c] = 0.0

        @script
        def scale(sums: self.type, factor: f32):
            for r, c in self.registers():
                sums[r, c] *= factor

        self.clear, self.scale = clear, scale

    def registers(self):
        """`for r, c in tile.registers()`."""
        return unrolled(*self.shape)

    def pairs(self):
        """`for r, pair in tile.pairs()`: registers `2 * pair` and the next hold neighbouring columns."""
        return unrolled(self.lane_rows, self.lane_columns // 2)

    @staticmethod
    def row(r: Expr) -> Expr:
        return LANE_ROW + 8 * r

    @staticmethod
    def column(c: Expr) -> Expr:
        return LANE_COLUMN + WarpTile.past_first_column(c)

    @staticmethod
    def past_first_column(c: Expr) -> Expr:
        """The part of `column(c)` that is the same in every lane."""
        return c // 2 * 8 + c % 2


class RowProduct:
    """`multiply(sums, words, a_start, a_row, b_start, b_row)` adds A B^T, for rows of two shared tiles.

    `words` are registers of shape `words_shape`. If A is `held`, `hold(words, a_start, a_row)` fills them once.
    """

    def __init__(self, tile: WarpTile, a: SharedTile, b: SharedTile, held: bool, mma: Function | None = None):
        blocks, panel_steps = tile.rows // 16, a.panel_chunks // 2
        mma = mma or (SHORT_SUM_MMA if a.panels == 1 else MMA)[a.dtype]
        steps = a.panels * panel_steps
        self.words_shape = [steps if held else 1, blocks, 4]
        self.words_type = u32[tuple(self.words_shape)]
        # A float32 step is some ten times the code of the others.
        panels = repeat(a.panels, attrs="u1" if a.dtype == "float32" and not held else "u")

        @script
        def load_a(words: ~u32, start: i32, first_row: i32, step: i32):
            row, chunk = DOWN_FIRST
            for i in unrolled(blocks):
                load_matrices(words + 4 * i, start + a.chunk_offset(first_row + row, chunk, 16 * i, 2 * step))

        @script
        def hold(words: self.words_type, a_start: i32, a_row: i32):
            for step in unrolled(steps):
                load_a(~words[step, 0, 0], a_start, a_row, step)

        @script
        def multiply(sums: tile.type, words: self.words_type, a_start: i32, a_row: i32, b_start: i32, b_row: i32):
            row, chunk = ACROSS_FIRST
            b_words = register_tensor(u32, [2, 2])
            for step in (panels * repeat(panel_steps, attrs="u")).on(0):
                slot = step if held else 0
                if not held:
                    load_a(~words[0, 0, 0], a_start, a_row, step)
                for j in unrolled(tile.columns // 16):
                    load_matrices(b_words, b_start + b.chunk_offset(b_row + row, chunk, 16 * j, 2 * step))
                    for half, i in unrolled(2, blocks):
                        c = 4 * j + 2 * half
                        mma(~sums[2 * i, c], ~sums[2 * i + 1, c], ~words[slot, i, 0], ~b_words[half, 0])

        self.hold, self.multiply = hold, multiply


class ColumnProduct:
    """The steps of a product A B whose B is columns of a shared tile. Each takes `depth` of its rows.

    `add_step(sums, a_words, b_start, b_row, b_column, step)` takes A's registers, of shape `words_shape`. The warp's
    groups of 16 columns start at `b_column` and lie `spread` groups apart.

    In float32, lane t takes terms 2t and 2t + 1 of a step, where the instruction expects t and t + 4. The order of a
    sum's terms is free, and this one is how an earlier product leaves them.
    """

    def __init__(self, tile: WarpTile, b: SharedTile, spread: int = 1):
        blocks, mma = tile.rows // 16, MMA[b.dtype]
        self.depth, self.words_shape = 2 * b.lanes, [blocks, 4]

        @script
        def add_half_step(sums: tile.type, a_words: u32[blocks, 4], start: i32, b_row: i32, b_column: i32, step: i32):
            row, chunk = DOWN_FIRST
            b_words = register_tensor(u32, [2, 2])
            for j in unrolled(tile.columns // 16):
                offset = b.chunk_offset(b_row + row, chunk, 16 * step, 2 * spread * j, b_column // b.lanes)
                load_transposed(b_words, start + offset)
                for half, i in unrolled(2, blocks):
                    c = 4 * j + 2 * half
                    mma(~sums[2 * i, c], ~sums[2 * i + 1, c], ~a_words[i, 0], ~b_words[half, 0])

        @script
        def add_float_step(sums: tile.type, a_words: u32[blocks, 4], start: i32, b_row: i32, b_column: i32, step: i32):
            b_words = register_tensor(u32, [2])
            for j in unrolled(tile.columns // 8):
                for word in unrolled(2):
                    offset = b.offset(b_row + LANE_COLUMN + word, LANE_ROW, 8 * step, pair_column(j, spread), b_column)
                    b_words[word] = as_word(shared_at(start + offset, f32)[0])
                for i in unrolled(blocks):
                    mma(~sums[2 * i, 2 * j], ~sums[2 * i + 1, 2 * j], ~a_words[i, 0], b_words)

        self.add_step = add_float_step if b.dtype == "float32" else add_half_step


def pair_column(pair: Expr, spread: int) -> Expr:
    """How far a lane's pair lies from its first, if the warp's groups of 16 columns are `spread` groups apart."""
    return 8 * pair if spread == 1 else pair // 2 * 16 * spread + pair % 2 * 8


def chained_product(tile: WarpTile, a: WarpTile, b: SharedTile) -> Function:
    """`multiply(sums, a_sums, b_start, b_row)` adds A B, where A is an earlier product, rounded to B's dtype."""
    product, pack = ColumnProduct(tile, b), PACK.get(b.dtype)

    @script
    def multiply(sums: tile.type, a_sums: a.type, b_start: i32, b_row: i32):
        a_words = register_tensor(u32, product.words_shape)
        for step in unrolled(a.columns // product.depth):
            for i, word in unrolled(*product.words_shape):
                r = 2 * i + word % 2
                if b.dtype == "float32":
                    a_words[i, word] = as_word(a_sums[r, 2 * step + word // 2])
                else:
                    c = 4 * step + word // 2 * 2
                    a_words[i, word] = pack(a_sums[r, c], a_sums[r, c + 1])
            product.add_step(sums, a_words, b_start, b_row, 0, step)

    return multiply


def stager(tile: WarpTile, target: SharedTile, first_column: Index = 0, spread: int = 1) -> Function:
    """`stage(start, first_row, sums)` rounds the sums into rows of a shared tile."""
    is_float, pack = target.dtype == "float32", PACK.get(target.dtype)

    @script
    def stage(start: i32, first_row: i32, sums: tile.type):
        for r, pair in tile.pairs():
            more_columns = pair_column(pair, spread)
            offset = start + target.offset(first_row + LANE_ROW, LANE_COLUMN, 8 * r, more_columns, first_column)
            if is_float:
                shared_at(offset, WORDS[2])[0] = cast(~sums[r, 2 * pair], ~WORDS[2])[0]
            else:
                shared_at(offset, u32)[0] = pack(sums[r, 2 * pair], sums[r, 2 * pair + 1])

    return stage
