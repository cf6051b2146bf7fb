"""The tensor core's instructions, which the 32 lanes of a warp run together.

One product is 16 x 8 and two chunks deep, which is 32, 16 or 8 values. Lane 4g + t holds word t of a chunk:

    a[0], a[1]      the first chunk of rows g and g + 8        b[0]    the first chunk of column g
    a[2], a[3]      the second chunk of those rows             b[1]    its second chunk

It receives columns 2t and 2t + 1 of the result, for row g in `upper` and for row g + 8 in `lower`.
"""

from hidet.ir.func import Function
from hidet.lang import asm, f32, i32, register_tensor, u32

from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.cuda.elements import as_float
from _hpex_kernels.lib.cuda.maths import maximum
from _hpex_kernels.lib.cuda.shared_tile import shared_address
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.script import primitive, script, unrolled

as_word = primitive("as_word", [f32], u32, "__float_as_uint(a)")

_TF32_BITS = u32(0xFFFFE000)
_SIGN_AND_EXPONENT = u32(0xFF800000)
_HALF_PLACE = 2.0**-11


def _matrix_loader(modifier: str) -> Function:
    instruction = f"ldmatrix.sync.aligned.m8n8.x4{modifier}.shared.b16 {{%0, %1, %2, %3}}, [%4];"

    @script
    def load_matrices(words: ~u32, offset: i32):
        row: u32 = shared_address(offset)
        # Hidet drops the fence of an `asm` whose operands it rewrites, which it does to array elements.
        w0, w1, w2, w3 = u32(0), u32(0), u32(0), u32(0)
        asm(instruction, outputs=[w0, w1, w2, w3], inputs=[row], is_volatile=True, memory_fence=True)
        words[0], words[1], words[2], words[3] = w0, w1, w2, w3

    return load_matrices


load_matrices, load_transposed = _matrix_loader(""), _matrix_loader(".trans")
"""Lane 8m + r gives the offset of row r of matrix m, and every lane receives one word of each of the four."""


def _multiplier(depth: int, a_type: str, b_type: str | None = None) -> Function:
    opcode = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{a_type}.{b_type or a_type}.f32"
    instruction = opcode + " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"

    @script
    def mma(upper: ~f32, lower: ~f32, a: ~u32, b: ~u32):
        sums = [upper[0], upper[1], lower[0], lower[1]]
        asm(instruction, output_inputs=sums, inputs=[a[0], a[1], a[2], a[3], b[0], b[1]], is_volatile=True)

    return mma


def fp8_multiplier(a_dtype: str, b_dtype: str) -> Function:
    """As `MMA`, from sm_89 on. See `has_short_fp8_sums` before chaining many."""
    return _multiplier(32, FORMATS[a_dtype].ptx_type, FORMATS[b_dtype].ptx_type)


_mma_tf32 = _multiplier(8, "tf32")


@script
def _split(high: ~u32, low: ~u32, word: u32):
    """Rounds to tf32 by adding half of its last place. As an integer addition that would turn some NaNs into 0."""
    high[0] = as_word(as_float(word) + as_float(word & _SIGN_AND_EXPONENT) * _HALF_PLACE) & _TF32_BITS
    low[0] = as_word(as_float(word) - as_float(high[0]))


def _float_multiplier(precise: bool) -> Function:
    """Three tf32 products of high and low parts. The tensor core truncates its sums, so the running one stays out."""

    @script
    def mma(upper: ~f32, lower: ~f32, a: ~u32, b: ~u32):
        a_high, a_low = register_tensor(u32, [4]), register_tensor(u32, [4])
        b_high, b_low = register_tensor(u32, [2]), register_tensor(u32, [2])
        small, large = register_tensor(f32, [4]), register_tensor(f32, [4])
        for i in unrolled(4):
            _split(~a_high[i], ~a_low[i], a[i])
            small[i] = 0.0
        for i in unrolled(2):
            _split(~b_high[i], ~b_low[i], b[i])
        if precise:
            _mma_tf32(small, ~small[2], a_low, b_low)
        _mma_tf32(small, ~small[2], a_low, b_high)
        _mma_tf32(small, ~small[2], a_high, b_low)
        for i in unrolled(4):  # an infinity's low part is NaN; without it the high parts give the right infinity
            small[i] = maximum(small[i], f32.min_value)
            large[i] = 0.0 if precise else small[i]
        _mma_tf32(large, ~large[2], a_high, b_high)
        if precise:
            for i in unrolled(4):
                large[i] += small[i]
        for i in unrolled(2):
            upper[i] += large[i]
            lower[i] += large[2 + i]

    return mma


MMA: dict[Dtype, Function] = {
    "float16": _multiplier(16, "f16"),
    "bfloat16": _multiplier(16, "bf16"),
    "float32": _float_multiplier(precise=False),
}
"""`mma(upper, lower, a, b)` adds one product to the sums."""
SHORT_SUM_MMA = {**MMA, "float32": _float_multiplier(precise=True)}
"""A float32 sum of a few terms has almost no rounding error, and matching it takes the fourth product too."""
