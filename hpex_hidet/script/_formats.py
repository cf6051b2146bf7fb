"""How each dtype lies in memory, and how it becomes one of a kernel's kinds of value."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from hidet.ir import dtypes
from hidet.ir.expr import Call, Cast, Expr, Var
from hidet.ir.func import Function
from hidet.ir.type import DataType, FuncType

from _hpex_kernels.kernel import Target
from hpex_hidet.script import _values as values
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._hidet import scripted

with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # Hidet's use of `ast`
    from _hpex_kernels.lib import fp8
    from _hpex_kernels.lib.cpu.elements import Elements
    from _hpex_kernels.lib.cpu.fp8 import NearestFp8Elements
    from _hpex_kernels.lib.cuda.elements import PACK, WIDEN

library: dict[str, Function] = {}
"""The functions of `lib/` that some kernel has called."""


def call_library(function: Function, *arguments: Expr) -> Expr:
    library[function.name] = function
    return Call(Var(None, FuncType.from_func(function), name=function.name), arguments)


@scripted
def _vectors(name: Any, lanes: int) -> Elements | NearestFp8Elements:
    return (NearestFp8Elements if name in fp8.FORMATS else Elements)(name, lanes)


@scripted
def _fp8_converter(make: Callable[[str, DataType], Function], name: str) -> Function:
    return make(name, dtypes.f32)


class Format(NamedTuple):
    name: str
    item: DataType
    kind: type

    @property
    def is_half(self) -> bool:
        return self.name in WIDEN

    @property
    def is_fp8(self) -> bool:
        return self.name in fp8.FORMATS

    def decode(self, item: Expr, target: Target) -> Expr:
        if self.is_fp8:
            return call_library(_fp8_converter(fp8.decoder, self.name), Cast(item, dtypes.u32))
        if not self.is_half:
            return item if self.item == values.TYPES[self.kind] else Cast(item, values.TYPES[self.kind])
        if target.is_cpu:
            return values.from_header(f"from_{self.name}", float, item)
        return call_library(WIDEN[self.name], item)

    def encode(self, value: Any, target: Target) -> Expr:
        number = values.convert(self.kind, value)
        if self.is_fp8:
            return Cast(call_library(_fp8_converter(fp8.nearest_encoder, self.name), number), self.item)
        if not self.is_half:
            return number if self.item == values.TYPES[self.kind] else Cast(number, self.item)
        if target.is_cpu:
            return values.from_header(f"to_{self.name}", self.item, number)
        return Cast(call_library(PACK[self.name], number, values.convert(float, 0.0)), self.item)

    def load_vector(self, address: Expr, count: Expr, target: Target) -> Expr:
        return call_library(_vectors(self.name, target.lanes).load, address, count)

    def store_vector(self, address: Expr, vector: Expr, count: Expr, target: Target) -> Expr:
        return call_library(_vectors(self.name, target.lanes).store, address, vector, count)


FORMATS = {
    form.name: form
    for form in [
        Format("float32", dtypes.f32, float),
        Format("float16", dtypes.u16, float),
        Format("bfloat16", dtypes.u16, float),
        *(Format(name, dtypes.u8, float) for name in fp8.FORMATS),
        Format("int64", dtypes.i64, int),
        Format("int32", dtypes.i32, int),
        Format("int16", dtypes.i16, int),
        Format("int8", dtypes.i8, int),
        Format("uint8", dtypes.u8, int),
        Format("bool", dtypes.u8, bool),
    ]
}
NAMES: dict[Any, str] = {getattr(torch, name): name for name in FORMATS}


def format_of(dtype: Any) -> Format:
    """From torch's name for it, Hidet's or Python's."""
    known = {**NAMES, float: "float32", int: "int64", bool: "bool"}
    if (name := dtype.name if isinstance(dtype, DataType) else known.get(dtype)) not in FORMATS:
        raise Mistake(f"dtype must be float, int, bool or one of torch's {', '.join(FORMATS)}, got {dtype}")
    return FORMATS[name]
