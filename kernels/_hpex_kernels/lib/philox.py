"""Philox4x32-7 (Salmon et al., 2011): four random words from four words of counter and a 64-bit seed.

Seven rounds are the fewest that pass BigCrush.
"""

from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i64, meta, u32, u64

from _hpex_kernels.lib.script import script

_ROUNDS = 7
_MULTIPLIERS = u32(0xD2511F53), u32(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85


def generator(word: DataType, multiply: Function) -> Function:
    """`philox(words, seed)` replaces a counter's four words, which may be vectors, with random ones.

    `multiply(high, low, word, factor)` gives both halves of a product.
    """
    key_offsets = [[u32(step * turn % 2**32) for step in _KEY_STEPS] for turn in range(_ROUNDS)]

    @script
    def philox(words: ~word, seed: i64):
        for low_offset, high_offset in meta.each(key_offsets):
            high0, low0, high2, low2 = words[0], words[0], words[2], words[2]
            multiply(~high0, ~low0, words[0], _MULTIPLIERS[0])
            multiply(~high2, ~low2, words[2], _MULTIPLIERS[1])
            words[0], words[1] = high2 ^ words[1] ^ (cast(seed, u32) + low_offset), low2
            words[2], words[3] = high0 ^ words[3] ^ (cast(seed >> 32, u32) + high_offset), low0

    return philox


@script
def _multiply(high: ~u32, low: ~u32, word: u32, factor: u32):
    product = cast(word, u64) * cast(factor, u64)
    high[0], low[0] = cast(product >> 32, u32), cast(product, u32)


philox = generator(u32, _multiply)
"""For one thread, on any target."""
