"""Philox with a counter in each lane. Its words travel as the bits of a `vec`."""

from hidet.lang import i32, u32

from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.philox import generator
from _hpex_kernels.lib.script import primitive, script

same_words = primitive("same_words", [i32], vec, "(vec)(integers{} + a)")
rising_words = primitive("rising_words", [i32], vec, "(vec)(LANE + a)")

_even_products = primitive("even_products", [vec, u32], vec, "(vec)vpmuludq((words)a, words{} + b)")
_odd_to_even = primitive("odd_to_even", [vec], vec, "__builtin_shuffle(a, LANE | 1)")
_even_to_odd = primitive("even_to_odd", [vec], vec, "__builtin_shuffle(a, LANE & ~1)")
_alternate = primitive("alternate", [vec, vec], vec, "__builtin_shuffle(a, b, LANE + (LANE & 1) * LANES)")
_mix = primitive("mix", [vec, vec, u32], vec, "(vec)((words)a ^ ((words)b ^ c))")


@script
def _multiply(high: ~vec, low: ~vec, word: vec, factor: u32):
    even, odd = _even_products(word, factor), _even_products(_odd_to_even(word), factor)
    high[0], low[0] = _alternate(_odd_to_even(even), odd), _alternate(even, _even_to_odd(odd))


philox = generator(vec, _multiply, _mix)
