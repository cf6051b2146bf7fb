"""Writing zeros, to shared or to global memory."""

from hidet.lang import cast, f32, register_tensor, void_p

from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.script import script, unrolled

_quads = Elements("float32", 4)


@script
def zero_chunk(target: void_p):
    zeros = register_tensor(f32, [4])
    for i in unrolled(4):
        zeros[i] = 0.0
    _quads.store(cast(target, ~f32), zeros)
