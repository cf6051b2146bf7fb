"""Functions of a thread's scalars or of the CPU's vectors, whichever they are given. Maths on them serves both."""

from collections.abc import Callable

from hidet.ir.expr import Expr, convert
from hidet.ir.tools import infer_type
from hidet.ir.type import DataType
from hidet.lang import f32, u32

from _hpex_kernels.lib.cpu.vector import splat, vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.script import primitive

WORD_OF = {f32: u32, vec: words}
"""For each type of real number, the type of its bits."""
_VECTOR_OF = {f32: vec, u32: words}
_SPLAT = {f32: splat, u32: primitive("splat_word", [u32], words, "a + words{}")}


def _lanewise(
    name: str, parameters: list[DataType], result: DataType, scalar: str, vector: str = "", **by_arch: str
) -> Callable[..., Expr]:
    on_scalars = primitive(f"scalar_{name}", parameters, result, scalar, **by_arch)
    on_vectors = primitive(f"vector_{name}", [_VECTOR_OF[p] for p in parameters], _VECTOR_OF[result], vector or scalar)

    def call(*arguments: Expr | float) -> Expr:
        typed = [(argument, infer_type(convert(argument))) for argument in arguments]
        if all(kind in _SPLAT for _, kind in typed):
            return on_scalars(*arguments)
        return on_vectors(*(_SPLAT[kind](argument) if kind in _SPLAT else argument for argument, kind in typed))

    return call


sqrt = _lanewise("sqrt", [f32], f32, "sqrtf(a)", "vsqrtps(a)")
to_bits = _lanewise("to_bits", [f32], u32, "__builtin_bit_cast(uint32_t, a)", "(words)a", sm_="__float_as_uint(a)")
from_bits = _lanewise("from_bits", [u32], f32, "__builtin_bit_cast(float, a)", "(vec)a", sm_="__uint_as_float(a)")
if_less = _lanewise("if_less", [f32] * 4, f32, "a < b ? c : d")
"""`if_less(a, b, then, otherwise)`. A NaN is less than nothing."""
word_if_less = _lanewise("word_if_less", [f32, f32, u32, u32], u32, "a < b ? c : d")
word_if_nan = _lanewise("word_if_nan", [f32, u32, u32], u32, "a != a ? b : c")
larger_word = _lanewise("larger_word", [u32, u32], u32, "a > b ? a : b")


def magnitude(x: Expr) -> Expr:
    return from_bits(to_bits(x) & u32(0x7FFFFFFF))


def larger_size(size: Expr, value: Expr) -> Expr:
    """The larger of a magnitude and the value's. Compared as bits, infinity beats every number and NaN beats that."""
    return from_bits(larger_word(to_bits(size), to_bits(magnitude(value))))


def maximum(kept: Expr, other: Expr) -> Expr:
    """Where either is NaN, the result is `kept`."""
    return if_less(kept, other, other, kept)
