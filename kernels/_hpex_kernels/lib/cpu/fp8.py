"""Loading and storing vectors of 8-bit floats."""

from hidet.lang import i32, register_tensor, u8, void

from _hpex_kernels.lib.cpu.elements import Elements, partial_loader
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.cpu.words import words
from _hpex_kernels.lib.fp8 import FORMATS, nearest_encoder, stochastic_encoder
from _hpex_kernels.lib.script import primitive, script

_store_codes = primitive("store_codes", [~u8, words], void, "(void)(*(octets *)a = gather_low_octets(b))")

# Both formats load by way of float16, whose high byte is an e5m2. An e4m3 goes one bit lower, where it stands for a
# 256th of its value, and leaves a copy of its sign in the top bit of the exponent. Adding one to a NaN flips that
# copy, so the exclusive or leaves the bit set for a NaN alone.
_E4M3_AS_HALVES = "({ halves h = vpmovsxbw((octets *)a) << 7; h ^ (h + 0x80 & 0x4000); })"
_LOAD = {
    "float8_e4m3fn": primitive("load_e4m3", [~u8], vec, f"vcvtph2ps({_E4M3_AS_HALVES}) * 256.0f"),
    "float8_e5m2": primitive("load_e5m2", [~u8], vec, "vcvtph2ps(vpmovsxbw((octets *)a) << 8)"),
}


def _code_storer(lanes: int):
    @script
    def store_codes(target: ~u8, codes: words, count: i32):
        if count >= lanes:
            _store_codes(target, codes)
        else:
            padded = register_tensor(u8, [lanes])
            _store_codes(padded, codes)
            for i in range(count):
                target[i] = padded[i]

    return store_codes


class NearestFp8Elements:
    """As `Elements`. Loads are exact, and stores round as `nearest_encoder` does."""

    def __init__(self, dtype: str, lanes: int):
        encode, store_codes = nearest_encoder(dtype, vec), _code_storer(lanes)

        @script
        def store(target: ~u8, values: vec, count: i32):
            store_codes(target, encode(values), count)

        self.item, self.pointer = u8, ~u8
        self.load, self.store = partial_loader(_LOAD[dtype], u8, lanes), store


class Fp8Elements:
    """As `Elements`, but `store(target, values, noise, count)` rounds stochastically."""

    def __init__(self, dtype: str, lanes: int):
        encode, store_codes = stochastic_encoder(dtype, vec), _code_storer(lanes)

        @script
        def store(target: ~u8, values: vec, noise: words, count: i32):
            store_codes(target, encode(values, noise), count)

        self.item, self.pointer = u8, ~u8
        self.load, self.store = partial_loader(_LOAD[dtype], u8, lanes), store


def elements_of(dtype: str, lanes: int) -> Elements | NearestFp8Elements:
    """For any dtype, the 8-bit floats included."""
    return NearestFp8Elements(dtype, lanes) if dtype in FORMATS else Elements(dtype, lanes)
