"""Between a vector's lanes and narrower integers in memory."""

from hidet.lang import f32, i32, u8, u16, u32, void, void_p

from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.script import primitive

load_nibbles = primitive(
    "load_nibbles",
    [~u32],
    words,
    "(a[0] + words{}) >> (words)LANE * 4",
    avx512="(LANE < 8 ? a[0] + words{} : a[1] + words{}) >> (words)(LANE & 7) * 4",
)
"""Each lane has its nibble at the bottom, and later ones above it."""
load_bytes = primitive("load_bytes", [void_p], words, "vpmovzxbd((octets *)a)")

load_flags = primitive("load_flags", [~u8], vec, "(vec)vpmovzxbd((octets *)a)")
keep_flagged = primitive("keep_flagged", [vec, vec, f32], vec, "(words)b == 0 ? c - vec{} : a")
"""`keep_flagged(values, flags, fill)`."""
if_reached = primitive(
    "if_reached", [~u16, i32, f32], vec, "(integers)vpmovzxwd(*(halves *)a) >= b ? c - vec{} : vec{}"
)
"""`if_reached(halves, threshold, value)`: the value in each lane whose half reaches the threshold, and else 0."""

store_four_lanes = primitive(
    "store_four_lanes", [~u16, words, i32], void, "(void)__builtin_memcpy(a, (char *)&b + 16 * c, 16)"
)
"""`store_four_lanes(target, values, which four)`."""

BYTE_VECTORS = 4
# AVX2 packs within each half of a vector, and so leaves the words to be put in order.
_PACK = "__builtin_ia32_packusdw256((integers)b[{}], (integers)b[{}])"
_PACKED = f"(words)__builtin_ia32_packuswb256({_PACK.format(0, 1)}, {_PACK.format(2, 3)})"
store_bytes = primitive(
    "store_bytes",
    [~u8, ~words],
    void,
    f"(void)({', '.join(f'((octets *)a)[{i}] = gather_low_octets(b[{i}])' for i in range(BYTE_VECTORS))})",
    avx2=f"(void)(*(words *)a = __builtin_shuffle({_PACKED}, LANE / 2 + LANE % 2 * 4))",
)
"""Stores `BYTE_VECTORS` vectors, each of whose lanes holds a byte."""
