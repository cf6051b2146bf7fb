"""Reading an operand of any dtype as float32."""

from collections.abc import Callable
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, u8, void, void_p

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import CACHE_LINE, Elements
from _hpex_kernels.lib.cpu.loops import in_registers, out_of_line
from _hpex_kernels.lib.cpu.vector import prefetch, vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.script import primitive, script

_copy = primitive("copy_line", [void_p, void_p, i32], void, "(void)__builtin_memcpy(a, b, c)")
_clear = primitive("clear_lines", [void_p, i32], void, "(void)__builtin_memset(a, 0, b)")

# e5m2 is the top byte of a float16. One place lower, e4m3 is a float16 of 1/256 its value, but for the exponent's top
# bit. That holds a copy of the sign, and must be set for NaN alone: the one code in which adding 1 carries so far.
_SIGNED = "vpmovsxbw(*(halves *)a)"
_load_e5m2 = primitive("e5m2_as_halves", [~u8], words, f"(words)({_SIGNED} << 8)")
_load_e4m3 = primitive(
    "e4m3_as_halves", [~u8], words, f"({{ wide_halves h = {_SIGNED} << 7; (words)(h ^ (h + 0x80 & 0x4000)); }})"
)
_widen_half = primitive("widen_half_of", [words, i32], vec, "vcvtph2ps(((halves *)&a)[b])")


class _Halves(NamedTuple):
    load: Callable[[Expr], Expr]
    gain: float


_AS_HALVES = {"float8_e5m2": _Halves(_load_e5m2, 1.0), "float8_e4m3fn": _Halves(_load_e4m3, 256.0)}


def _fp8_pair_loader(dtype: str) -> Function:
    @script
    def load_pair(pair: ~vec, source: ~u8):
        bits = _AS_HALVES[dtype].load(source)
        pair[0], pair[1] = _widen_half(bits, 0), _widen_half(bits, 1)

    return load_pair


def _pair_loader(dtype: str, lanes: int) -> Function:
    elements = Elements(dtype, lanes)

    @script
    def load_pair(pair: ~vec, source: elements.pointer):
        pair[0], pair[1] = elements.load(source, lanes), elements.load(source + lanes, lanes)

    return load_pair


class Operand(NamedTuple):
    """A matrix that is stored as dense lines, a `step` apart."""

    dtype: str
    along: bool
    """Whether the product sums along each line, as it does for both operands of `F.linear`, or across the lines."""

    @property
    def fits_bfloat16(self) -> bool:
        return self.dtype == "bfloat16" or self.dtype in _AS_HALVES

    def stored(self, outer: Expr, terms: Expr) -> list[Expr]:
        """A place or a size, as lines and then items. `outer` counts rows on the left, and columns on the right."""
        return [outer, terms] if self.along else [terms, outer]

    def at(self, start: Expr, step: Expr, outer: Expr, term: Expr) -> Expr:
        line, item = self.stored(outer, term)
        return start + line * step + item


@out_of_line
@script
def _pad(patch: ~u8, height: i32, width: i32, source: ~u8, step: i64, lines: i32, count: i32):
    _clear(patch, height * width)
    if count > 0:
        for line in range(lines if lines < height else height):
            _copy(patch + line * width, source + line * step, count if count < width else width)


class Reader:
    """`load_pair(pair, source)` reads two whole vectors, which times `gain` are the operand's values.

    At the operand's edges, `pad(patch, height, width, source, step, lines, count)` first copies what there is of a
    rectangle, and fills it up with zeros. So no inner loop has a second form for partial vectors.
    """

    def __init__(self, dtype: str, lanes: int):
        is_fp8 = dtype in _AS_HALVES
        self.item = u8 if is_fp8 else Elements(dtype, lanes).item
        self.pointer, size = ~self.item, self.item.nbytes
        self.gain = _AS_HALVES[dtype].gain if is_fp8 else 1.0
        self.load_pair = _fp8_pair_loader(dtype) if is_fp8 else _pair_loader(dtype, lanes)

        @script
        def pad(patch: self.pointer, height: i32, width: i32, source: self.pointer, step: i64, lines: i32, count: i32):
            _pad(cast(patch, ~u8), height, width * size, cast(source, ~u8), step * size, lines, count * size)

        self.pad = pad

    def prefetcher(self, items: int) -> Function:
        line = CACHE_LINE // self.item.nbytes

        @script
        def prefetch_items(source: self.pointer):
            for i in in_registers(ceil_div(items, line)):
                prefetch(source + i * line)

        return prefetch_items
