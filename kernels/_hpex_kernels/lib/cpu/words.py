"""`words`: a Hidet dtype for one CPU vector of unsigned 32-bit integers, with C's operators, on `u32` scalars too."""

from hidet.ir.dtypes import name2dtype, promotion
from hidet.ir.dtypes.vector import VectorType
from hidet.lang import i32, u32, void, void_p

from _hpex_kernels.lib.script import primitive


class _CpuWords(VectorType):
    def __init__(self):
        super().__init__(u32, 16)
        self._name = self._short_name = "words"

    def is_boolean(self) -> bool:
        return False


words = name2dtype["words"] = _CpuWords()
promotion._promotion_table.update({(words, words): words, (words, u32): words, (u32, words): words})

same_words = primitive("same_words", [u32], words, "a + words{}")
count_from = primitive("count_from", [u32], words, "a + (words)LANE")
"""Each lane holds one more than the last."""
count_in_fours = primitive("count_in_fours", [u32], words, "a + (words)(LANE % 4 * (LANES / 4) + LANE / 4)")
"""The same numbers, dealt out to each group of four lanes in turn."""
word_of = primitive("word_of", [words, i32], u32, "a[b]")
load_words = primitive("load_words", [void_p], words, "*(words *)a")
store_words = primitive("store_words", [void_p, words], void, "(void)(*(words *)a = b)")
