"""Hidet Script functions that can be defined anywhere, and primitives for what Hidet lacks."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import hidet
from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.ir.primitives.func import call_primitive_func, register_primitive_function
from hidet.ir.type import BaseType, FuncType
from hidet.lang import f32, repeat

_serial_numbers = itertools.count()


def script(definition: Callable[..., Any]) -> Function:
    """`hidet.script`, for functions that factories make and that call each other across files.

    Each gets a name of its own and remembers its callees, from which the compiler gathers the module.
    """
    with hidet.script_module() as module:
        function = hidet.script(definition)
    function.name = f"{function.name}_{next(_serial_numbers)}"
    function.callees = module.functions[:-1]
    return function


@dataclass(frozen=True)
class Primitive:
    """One C++ expression of the parameters `a`, `b`, `c` and `d`."""

    parameters: Sequence[BaseType]
    result: BaseType
    expression: str
    by_arch: Mapping[str, str]

    def expression_for(self, arch: str) -> str:
        """An architecture inherits from the ones whose names it extends: `avx512_bf16` from `avx512`."""
        known = [name for name in self.by_arch if arch.startswith(name)]
        return self.by_arch[max(known, key=len)] if known else self.expression


PRIMITIVES: dict[str, Primitive] = {}


def primitive(
    name: str, parameters: Sequence[BaseType], result: BaseType, expression: str, **by_arch: str
) -> Callable[..., Expr]:
    symbol = f"op_{name}"
    PRIMITIVES[symbol] = Primitive(parameters, result, expression, by_arch)
    register_primitive_function(symbol, FuncType(list(parameters), result))
    return lambda *arguments: call_primitive_func(symbol, list(arguments))


def unrolled(*shape: int) -> Any:
    """One worker's loops, unrolled by the C++ compiler so that arrays indexed by them can live in registers."""
    return repeat(*shape, attrs="u" * len(shape)).on(0)


def smaller(a: Expr, b: Expr) -> Expr:
    """The minimum of two integers of one type."""
    return if_then_else(a < b, a, b)


def larger(a: Expr, b: Expr) -> Expr:
    """The maximum of two integers of one type."""
    return if_then_else(a < b, b, a)


sqrt = primitive("sqrt", [f32], f32, "sqrtf(a)")
log = primitive("logf", [f32], f32, "__builtin_logf(a)", sm_="logf(a)")
expm1 = primitive("expm1", [f32], f32, "expm1f(a)")
