"""Philox with a counter in each lane."""

from hidet.lang import u32

from _hpex_kernels.lib.cpu.words import same_words, words
from _hpex_kernels.lib.philox import generator
from _hpex_kernels.lib.script import primitive, script

_even_products = primitive("even_products", [words, words], words, "vpmuludq(a, b)")
_odd_to_even = primitive("odd_to_even", [words], words, "__builtin_shuffle(a, LANE | 1)")
_even_to_odd = primitive("even_to_odd", [words], words, "__builtin_shuffle(a, LANE & ~1)")
_alternate = primitive("alternate", [words, words], words, "__builtin_shuffle(a, b, LANE + (LANE & 1) * LANES)")


@script
def _multiply(high: ~words, low: ~words, word: words, factor: u32):
    even, odd = _even_products(word, same_words(factor)), _even_products(_odd_to_even(word), same_words(factor))
    high[0], low[0] = _alternate(_odd_to_even(even), odd), _alternate(even, _even_to_odd(odd))


philox = generator(words, _multiply)
