"""The sweep's two products for FP8 tensors, which stay FP8 in shared memory.

The scores come from the FP8 tensor cores where there are any. The weights are float16, and so the values are widened
to that, in registers and exactly.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32, i32, register_tensor, u32

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda.elements import PACK
from _hpex_kernels.lib.cuda.fp8 import has_fp8, pick_bytes
from _hpex_kernels.lib.cuda.mma import MMA, fp8_multiplier, load_transposed
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.cuda.warp_step import WordWidener
from _hpex_kernels.lib.cuda.warp_tile import DOWN_FIRST, LANE_COLUMN, WarpTile
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import has_short_fp8_sums

_multiply_halves, _pack_halves = MMA["float16"], PACK["float16"]


def score_multiplier(dtype: str, target: Target) -> tuple[Function, float]:
    """An `mma`, and how many times too small its sums are. Without 8-bit tensor cores it takes two float16 products,
    which spares the additions that the assembler's own stand-in for the instruction makes."""
    if has_short_fp8_sums(target):
        return fp8_multiplier(dtype, dtype), 1.0
    widener = WordWidener(dtype, target)

    @script
    def mma(upper: ~f32, lower: ~f32, a: ~u32, b: ~u32):
        wide_a, wide_b = register_tensor(u32, [2, 4]), register_tensor(u32, [2, 2])
        for i in unrolled(4):
            widener.widen(~wide_a[0, i], ~wide_a[1, i], a[i])
        for i in unrolled(2):
            widener.widen(~wide_b[0, i], ~wide_b[1, i], b[i])
        for half in unrolled(2):
            _multiply_halves(upper, lower, ~wide_a[half, 0], ~wide_b[half, 0])

    return mma, widener.shortfall**2


class QuadTile(WarpTile):
    """Of each 16 columns, a lane holds four neighbours."""

    @staticmethod
    def column(c: Expr) -> Expr:
        return 2 * LANE_COLUMN + QuadTile.past_first_column(c)

    @staticmethod
    def past_first_column(c: Expr) -> Expr:
        return c // 4 * 16 + c % 4


def value_product(outputs: QuadTile, weights: WarpTile, values: SharedTile, target: Target) -> tuple[Function, float]:
    """As `chained_product`, and how many times too small its sums are.

    `ldmatrix` transposes pairs of bytes, so a lane's word holds two channels of two keys. The even channels make one
    product and the odd ones another, and their results interleave.
    """
    blocks, widener = outputs.rows // 16, WordWidener(values.dtype, target)
    pairs_neighbours = has_fp8(target)  # as `cvt` does; the bit operations pair every second byte already

    @script
    def add_channels(sums: outputs.type, first: i32, a_words: u32[blocks, 4], codes: ~u32):
        """Of 16 keys and 16 channels, to the four registers from `first`."""
        b_words, upper, lower = register_tensor(u32, [2, 2]), register_tensor(f32, [2]), register_tensor(f32, [2])
        for word in unrolled(2):
            by_channel = pick_bytes(codes[word], u32(0), u32(0x3120)) if pairs_neighbours else codes[word]
            widener.widen(~b_words[0, word], ~b_words[1, word], by_channel)
        for parity, i in unrolled(2, blocks):
            c = first + parity
            for n in unrolled(2):
                upper[n], lower[n] = sums[2 * i, c + 2 * n], sums[2 * i + 1, c + 2 * n]
            _multiply_halves(upper, lower, ~a_words[i, 0], ~b_words[parity, 0])
            for n in unrolled(2):
                sums[2 * i, c + 2 * n], sums[2 * i + 1, c + 2 * n] = upper[n], lower[n]

    @script
    def multiply(sums: outputs.type, tile: weights.type, start: i32, first_key: i32):
        row, chunk = DOWN_FIRST
        a_words, codes = register_tensor(u32, [blocks, 4]), register_tensor(u32, [2, 2])
        for step in unrolled(weights.columns // 16):
            for i, word in unrolled(blocks, 4):
                r, c = 2 * i + word % 2, 4 * step + word // 2 * 2
                a_words[i, word] = _pack_halves(tile[r, c], tile[r, c + 1])
            for j in unrolled(outputs.columns // 32):
                load_transposed(codes, start + values.chunk_offset(first_key + row, chunk, 16 * step, 2 * j))
                for half in unrolled(2):
                    add_channels(sums, 8 * j + 4 * half, a_words, ~codes[half, 0])

    return multiply, widener.shortfall
