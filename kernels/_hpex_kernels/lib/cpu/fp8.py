"""Loading and storing vectors of 8-bit floats."""

from hidet.lang import i32, register_tensor, u8, void

from _hpex_kernels.lib.cpu.elements import partial_loader
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.fp8 import decoder, stochastic_encoder
from _hpex_kernels.lib.script import primitive, script

_load_codes = primitive("load_codes", [~u8], words, "vpmovzxbd((octets *)a)")
_store_codes = primitive("store_codes", [~u8, words], void, "(void)(*(octets *)a = gather_low_octets(b))")


class Fp8Elements:
    """As `Elements`, but `store(target, values, noise, count)` rounds stochastically."""

    def __init__(self, dtype: str, lanes: int):
        decode, encode = decoder(dtype, vec), stochastic_encoder(dtype, vec)

        @script
        def load_whole(source: ~u8) -> vec:
            return decode(_load_codes(source))

        @script
        def store(target: ~u8, values: vec, noise: words, count: i32):
            if count >= lanes:
                _store_codes(target, encode(values, noise))
            else:
                padded = register_tensor(u8, [lanes])
                _store_codes(padded, encode(values, noise))
                for i in range(count):
                    target[i] = padded[i]

        self.item, self.pointer = u8, ~u8
        self.load, self.store = partial_loader(load_whole, u8, lanes), store
