"""Random bits for a piece of a row: 16 for each value, in the order in which a CUDA thread uses them."""

from hidet.lang import cast, i32, i64, register_tensor, u16, u32

from _hpex_kernels.fp8_cast.schedule import GROUP
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.philox import philox
from _hpex_kernels.lib.cpu.vector import vec, weave_first, weave_second
from _hpex_kernels.lib.cpu.words import count_in_fours, same_words, words
from _hpex_kernels.lib.lanewise import from_bits
from _hpex_kernels.lib.script import script

# Weaving transposes each group of four lanes, after which counters that start in this order are in the right one.


def noise_maker(lanes: int):
    @script
    def make_noise(noise: ~u16, seed: i64, row: i32, left: i32, count: i32):
        for turn in range(ceil_div(count, GROUP * lanes)):
            state, out = register_tensor(words, [4]), cast(noise, ~vec) + 4 * turn
            state[0], state[1] = count_in_fours(cast(left // GROUP + turn * lanes, u32)), same_words(cast(row, u32))
            state[2], state[3] = same_words(u32(0)), same_words(u32(0))
            philox(state, seed)
            a, b, c, d = [from_bits(state[i]) for i in [0, 1, 2, 3]]
            low_ac, low_bd, high_ac, high_bd = (
                weave_first(a, c),
                weave_first(b, d),
                weave_second(a, c),
                weave_second(b, d),
            )
            out[0], out[1] = weave_first(low_ac, low_bd), weave_second(low_ac, low_bd)
            out[2], out[3] = weave_first(high_ac, high_bd), weave_second(high_ac, high_bd)

    return make_noise
