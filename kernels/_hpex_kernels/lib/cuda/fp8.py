"""Moving 8-bit floats between memory and float32 registers."""

from hidet.lang import cast, f32, register_tensor, u8, u32

from _hpex_kernels.lib.cuda.elements import WORDS
from _hpex_kernels.lib.fp8 import decoder, stochastic_encoder
from _hpex_kernels.lib.script import script, unrolled


class Fp8Elements:
    """As `Elements`, but `store(target, values, noise)` rounds stochastically. `lanes` is 1 or a multiple of 4."""

    def __init__(self, dtype: str, lanes: int):
        decode, encode, unit = decoder(dtype, f32), stochastic_encoder(dtype, f32), WORDS.get(lanes // 4)

        @script
        def load(values: ~f32, source: ~u8):
            if lanes == 1:
                values[0] = decode(cast(source[0], u32))
            else:
                packed = register_tensor(u32, [lanes // 4])
                cast(packed, ~unit)[0] = cast(source, ~unit)[0]
                for i in unrolled(lanes):
                    values[i] = decode(packed[i // 4] >> (i % 4 * 8))

        @script
        def store(target: ~u8, values: ~f32, noise: ~u32):
            if lanes == 1:
                target[0] = cast(encode(values[0], noise[0]), u8)
            else:
                packed = register_tensor(u32, [lanes // 4])
                for i in unrolled(lanes // 4):
                    packed[i] = u32(0)
                for i in unrolled(lanes):
                    packed[i // 4] = packed[i // 4] | encode(values[i], noise[i]) << (i % 4 * 8)
                cast(target, ~unit)[0] = cast(packed, ~unit)[0]

        self.item, self.pointer, self.load, self.store = u8, ~u8, load, store
