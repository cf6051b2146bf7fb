"""Moving two vectors at a time, for kernels that treat every element alike and so need not keep their order.

bfloat16 then needs no shuffles: one vector takes the even elements, from the low half of each word, and the other
the odd ones.
"""

from hidet.lang import cast, f32, i32, register_tensor, u16, u32

from _hpex_kernels.kernel import Dtype
from _hpex_kernels.lib.cpu.elements import Elements, partial_loader
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.lanewise import from_bits, to_bits
from _hpex_kernels.lib.script import primitive, script

_load_words = primitive("load_bf16_pairs", [~u16], vec, "*(vec *)a")
_join_high_halves = primitive(
    "join_high_halves",
    [words, words],
    vec,
    "(vec)(a >> 16 | b & 0xffff0000)",
    avx2="(vec)__builtin_shuffle((wide_halves)(a >> 16), (wide_halves)b, "
    "wide_halves{0, 17, 2, 19, 4, 21, 6, 23, 8, 25, 10, 27, 12, 29, 14, 31})",
)


def pair_loader(dtype: Dtype, lanes: int, by_parity: bool):
    """`load(pair, source, count)` reads `count` items, of `2 * lanes` at most. `by_parity` is for bfloat16."""
    elements, load_words = Elements(dtype, lanes), partial_loader(_load_words, u16, 2 * lanes)

    @script
    def load_pair(pair: ~vec, source: elements.pointer, count: i32):
        if by_parity:
            bits = to_bits(load_words(source, count))
            pair[0], pair[1] = from_bits(bits << u32(16)), from_bits(bits & u32(0xFFFF0000))
        else:
            pair[0], pair[1] = elements.load(source, count), elements.load(source + lanes, count - lanes)

    return load_pair


def pair_storer(dtype: Dtype, lanes: int, streams_from: int | None, by_parity: bool, ties_to_even: bool = True):
    """`store(target, first, second, count, streams)`.

    `by_parity` has no guard for NaN, whose low half must be zero. It is, if every input was bfloat16.
    """
    output, whole_words = Output(dtype, lanes, streams_from), Output("float32", lanes, streams_from)

    @script
    def rounded(values: vec) -> words:
        if ties_to_even:
            return to_bits(values) + u32(0x7FFF) + (to_bits(values) >> u32(16) & u32(1))
        return to_bits(values) + u32(0x8000)

    @script
    def store_pair(target: output.pointer, first: vec, second: vec, count: i32, streams: bool):
        if by_parity:
            joined = _join_high_halves(rounded(first), rounded(second))
            if count >= 2 * lanes:
                whole_words.store(cast(target, ~f32), joined, lanes, streams)
            else:
                padded = register_tensor(u16, [2 * lanes])
                cast(padded, ~vec)[0] = joined
                for i in range(count):
                    target[i] = padded[i]
        else:
            output.store(target, first, count, streams)
            output.store(target + lanes, second, count - lanes, streams)

    return store_pair
