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

_LOW_BITS, _SIZES, _TOP_BITS = u32(0x01010101), u32(0x7F7F7F7F), u32(0x80808080)


@script
def _e5m2_by_bits(first: ~u32, second: ~u32, word: u32):
    first[0], second[0] = pick_bytes(word, u32(0), u32(0x2404)), word & u32(0xFF00FF00)


@script
def _hidden(word: u32) -> u32:
    """From NVRTC's optimiser, which would take a rotation or a choice of bits apart into two instructions."""
    asm("", output_inputs=[word])
    return word


def _e4m3_by_bits(shares_nans: bool) -> Function:
    """One bit lower, an e4m3 is the float16 of a 256th of its value, and a NaN once the exponent's top bit is set."""

    @script
    def widen(first: ~u32, second: ~u32, word: u32):
        # Adding 1 changes the top bit of a NaN alone. Without the mask, a negative one carries into the next code.
        marked = word ^ word + _LOW_BITS & _TOP_BITS
        if not shares_nans:
            marked = word & _SIZES | (word & _SIZES) + _LOW_BITS & _TOP_BITS
        lower = _hidden(marked >> 1 | marked << 31)  # each code's last bit lands on top of the byte before
        high_bytes, low_bytes = lower ^ (lower ^ word) & _hidden(_TOP_BITS), lower & _TOP_BITS
        first[0] = pick_bytes(high_bytes, low_bytes, u32(0x2507))
        second[0] = pick_bytes(high_bytes, low_bytes, u32(0x3614))

    return widen


class WordWidener:
    """`widen(first, second, word)` turns four codes into two pairs of float16, which are `shortfall` times too small.

    Which codes make a pair depends on the target alone, so the two operands of a product agree. If it `shares_nans`,
    one may spread within its word, which saves an instruction where all four codes are terms of the same sums.
    """

    def __init__(self, dtype: str, target: Target, shares_nans: bool = False):
        instruction = f"cvt.rn.f16x2.{FORMATS[dtype].ptx_type}x2 %0, %1;"

        @script
        def convert(first: ~u32, second: ~u32, word: u32):
            low, high = u16(0), u16(0)
            asm("mov.b32 {%0, %1}, %2;", outputs=[low, high], inputs=[word])  # free, where a shift is not
            asm(instruction, outputs=[first[0]], inputs=[low])
            asm(instruction, outputs=[second[0]], inputs=[high])

        by_bits = (_e5m2_by_bits, 1.0) if dtype == "float8_e5m2" else (_e4m3_by_bits(shares_nans), 256.0)
        self.widen, self.shortfall = (convert, 1.0) if has_fp8(target) else by_bits


def _direct(tile: WarpTile, mma: Function) -> Function:
    @script
    def multiply(sums: tile.type, a_words: ~u32, b_words: ~u32):
        for j, i in unrolled(tile.columns // 8, tile.rows // 16):
            mma(~sums[2 * i, 2 * j], ~sums[2 * i + 1, 2 * j], a_words + 4 * i, b_words + 2 * j)

    return multiply


def _widening(tile: WarpTile, a: WordWidener, b: WordWidener) -> Function:
    """The order of a sum's terms is free, so each chunk of codes makes both chunks of one float16 product."""
    multiply_halves = _direct(tile, MMA["float16"])

    @script
    def multiply(sums: tile.type, a_words: ~u32, b_words: ~u32):
        a_halves, b_halves = register_tensor(u32, [tile.rows // 16, 4]), register_tensor(u32, [tile.columns // 8, 2])
        for chunk in unrolled(2):
            for i, lower in unrolled(tile.rows // 16, 2):
                a.widen(~a_halves[i, lower], ~a_halves[i, 2 + lower], a_words[4 * i + 2 * chunk + lower])
            for j in unrolled(tile.columns // 8):
                b.widen(~b_halves[j, 0], ~b_halves[j, 1], b_words[2 * j + chunk])
            multiply_halves(sums, ~a_halves[0, 0], ~b_halves[0, 0])

    return multiply


class WarpStep:
    """`multiply(sums, a_words, b_words)` adds a step. The finished sums must be multiplied by `shortfall`.

    If `is_short`, a long chain of steps loses the new terms' bits. Without 8-bit tensor cores, FP8 is widened here:
    the assembler's own stand-in for the instruction would end each product with four additions.
    """

    def __init__(self, tile: WarpTile, a_dtype: str, b_dtype: str, target: Target):
        self.shortfall, self.is_short = 1.0, False
        if ITEM_BYTES[a_dtype] > 1:
            self.multiply = _direct(tile, MMA[a_dtype])
        elif has_short_fp8_sums(target):
            self.multiply, self.is_short = _direct(tile, fp8_multiplier(a_dtype, b_dtype)), True
        else:
            a, b = (WordWidener(dtype, target, shares_nans=True) for dtype in (a_dtype, b_dtype))
            self.multiply, self.shortfall = _widening(tile, a, b), a.shortfall * b.shortfall
