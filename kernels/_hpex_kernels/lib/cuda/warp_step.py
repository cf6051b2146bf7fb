"""One step of a warp's product, from operands in registers: four words for each 16 rows of A or columns of B."""

from hidet.ir.func import Function
from hidet.lang import asm, register_tensor, u16, u32

from _hpex_kernels.kernel import ITEM_BYTES, Target
from _hpex_kernels.lib.cuda.fp8 import has_fp8, pick_bytes
from _hpex_kernels.lib.cuda.mma import MMA, fp8_multiplier
from _hpex_kernels.lib.cuda.warp_tile import WarpTile
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import has_short_fp8_sums

_SIZES, _SIGNS = u32(0x7F807F80), u32(0x80008000)


@script
def _e5m2_by_bits(first: ~u32, second: ~u32, word: u32):
    first[0], second[0] = pick_bytes(word, u32(0), u32(0x2404)), word & u32(0xFF00FF00)


@script
def _e4m3_by_bits(first: ~u32, second: ~u32, word: u32):
    """One bit lower, an e4m3 is the float16 of a 256th of its value. NaN alone carries into the exponent's top bit."""
    sizes = word & u32(0x7F7F7F7F)
    sizes = sizes | sizes + u32(0x01010101) & u32(0x80808080)
    first[0], second[0] = sizes << 7 & _SIZES | word << 8 & _SIGNS, sizes >> 1 & _SIZES | word & _SIGNS


class WordWidener:
    """`widen(first, second, word)` turns four codes into two pairs of float16, which are `shortfall` times too small.

    Which codes make a pair depends on the target alone, so the two operands of a product agree.
    """

    def __init__(self, dtype: str, target: Target):
        instruction = f"cvt.rn.f16x2.{FORMATS[dtype].ptx_type}x2 %0, %1;"

        @script
        def convert(first: ~u32, second: ~u32, word: u32):
            low, high = u16(0), u16(0)
            asm("mov.b32 {%0, %1}, %2;", outputs=[low, high], inputs=[word])  # free, where a shift is not
            asm(instruction, outputs=[first[0]], inputs=[low])
            asm(instruction, outputs=[second[0]], inputs=[high])

        by_bits = (_e5m2_by_bits, 1.0) if dtype == "float8_e5m2" else (_e4m3_by_bits, 256.0)
        self.widen, self.shortfall = (convert, 1.0) if has_fp8(target) else by_bits


def _direct(tile: WarpTile, mma: Function) -> Function:
    @script
    def multiply(sums: tile.type, a_words: ~u32, b_words: ~u32):
        for j, i in unrolled(tile.columns // 8, tile.rows // 16):
            mma(~sums[2 * i, 2 * j], ~sums[2 * i + 1, 2 * j], a_words + 4 * i, b_words + 2 * j)

    return multiply


def _widening(tile: WarpTile, a: WordWidener, b: WordWidener) -> Function:
    multiply_halves, a_count, b_count = _direct(tile, MMA["float16"]), tile.rows // 4, tile.columns // 4

    @script
    def multiply(sums: tile.type, a_words: ~u32, b_words: ~u32):
        a_halves, b_halves = register_tensor(u32, [2, a_count]), register_tensor(u32, [2, b_count])
        for half in unrolled(2):  # the compiler drops the other half; converting both ahead takes 30 more registers
            for i in unrolled(a_count):
                a.widen(~a_halves[0, i], ~a_halves[1, i], a_words[i])
            for i in unrolled(b_count):
                b.widen(~b_halves[0, i], ~b_halves[1, i], b_words[i])
            multiply_halves(sums, ~a_halves[half, 0], ~b_halves[half, 0])

    return multiply


class WarpStep:
    """`multiply(sums, a_words, b_words)` adds a step. The finished sums must be multiplied by `shortfall`.

    If `is_short`, a long chain of steps loses the new terms' bits.
    """

    def __init__(self, tile: WarpTile, a_dtype: str, b_dtype: str, target: Target, widens: bool):
        self.shortfall, self.is_short = 1.0, False
        if ITEM_BYTES[a_dtype] > 1:
            self.multiply = _direct(tile, MMA[a_dtype])
        elif has_fp8(target) and not widens:
            self.multiply, self.is_short = _direct(tile, fp8_multiplier(a_dtype, b_dtype)), has_short_fp8_sums(target)
        else:
            a, b = WordWidener(a_dtype, target), WordWidener(b_dtype, target)
            self.multiply, self.shortfall = _widening(tile, a, b), a.shortfall * b.shortfall
