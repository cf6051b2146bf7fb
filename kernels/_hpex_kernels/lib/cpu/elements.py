"""Loading and storing vectors of each dtype. Arithmetic is always in float32."""

import functools
from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import f32, i32, register_tensor, u16, void, void_p

from _hpex_kernels.kernel import Dtype, ceil_div
from _hpex_kernels.lib.cpu.loops import in_registers
from _hpex_kernels.lib.cpu.vector import prefetch, vec
from _hpex_kernels.lib.script import primitive, script

CACHE_LINE = 64

_copy_bytes = primitive("copy_bytes", [void_p, void_p, i32], void, "(void)__builtin_memcpy(a, b, c)")
_zero_bytes = primitive("zero_bytes", [void_p, i32], void, "(void)__builtin_memset(a, 0, b)")

# Rounds the upper half of each lane to nearest even. A NaN is set apart, as its payload could carry into the sign.
_ROUNDED = "((words)b + 0x7fff + ((words)b >> 16 & 1) | (words)(b != b))"

_LOAD = {
    "float32": primitive("load_f32", [~f32], vec, "*(vec *)a"),
    "float16": primitive("load_f16", [~u16], vec, "vcvtph2ps(*(halves *)a)"),
    "bfloat16": primitive(
        "load_bf16", [~u16], vec, "spread_high_halves((halves *)a)", avx512="(vec)(vpmovzxwd(*(halves *)a) << 16)"
    ),
}


def whole_stores(name: str, write: str) -> dict[Dtype, Callable[..., Expr]]:
    """`write` is a template of the C++ that puts a value at a pointer."""
    halves = functools.partial(write.format, "(halves *)a")
    return {
        "float32": primitive(f"{name}_f32", [~f32, vec], void, write.format("(vec *)a", "b")),
        "float16": primitive(f"{name}_f16", [~u16, vec], void, halves("vcvtps2ph(b)")),
        "bfloat16": primitive(
            f"{name}_bf16",
            [~u16, vec],
            void,
            halves(f"gather_high_halves({_ROUNDED})"),
            avx512=halves(f"vpmovdw({_ROUNDED} >> 16)"),
            avx512_bf16=halves("vcvtneps2bf16(b)"),
        ),
    }


_STORE = whole_stores("store", "(void)(*{} = {})")


def partial_loader(load_whole: Callable[[Expr], Expr], item: DataType, lanes: int):
    """Turns a load of a whole vector into `load(source, count)`, which reads `count` items and pads with zeros."""

    @script
    def load(source: ~item, count: i32) -> vec:
        if count >= lanes:
            return load_whole(source)
        padded = register_tensor(item, [lanes])
        _zero_bytes(padded, lanes * item.nbytes)
        if count > 0:
            _copy_bytes(padded, source, count * item.nbytes)
        return load_whole(padded)

    return load


class Elements:
    """Access to memory of one dtype. `load(source, count)` and `store(target, values, count)` touch `count` items
    at most, and cost one or two instructions when `count` is the constant `lanes`."""

    def __init__(self, dtype: Dtype, lanes: int):
        item = f32 if dtype == "float32" else u16
        store_whole = _STORE[dtype]

        @script
        def store(target: ~item, values: vec, count: i32):
            if count >= lanes:
                store_whole(target, values)
            elif count > 0:
                padded = register_tensor(item, [lanes])
                store_whole(padded, values)
                _copy_bytes(target, padded, count * item.nbytes)

        self.item, self.pointer = item, ~item
        self.load, self.store = partial_loader(_LOAD[dtype], item, lanes), store

    def row_prefetcher(self, width: int) -> Function:
        line = CACHE_LINE // self.item.nbytes

        @script
        def prefetch_row(row: self.pointer):
            for i in in_registers(ceil_div(width, line)):
                prefetch(row + i * line)

        return prefetch_row
