"""Hidet Script functions that can be defined anywhere, and primitives for what Hidet lacks."""

import inspect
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
from hidet.lang.constructs.meta import HidetMetaParamTypeList

_serial_numbers = itertools.count()


class Named(HidetMetaParamTypeList):
    """Parameters that functions hand on whole, and that a launch binds singly. Each is a type, or a list of them."""

    def __init__(self, **fields: BaseType | Sequence[BaseType]):
        super().__init__([])
        self._fields, self.names = fields, list[str]()
        for name, kinds in fields.items():
            self.names += [f"*{name}"] * len(kinds) if isinstance(kinds, list) else [name]
            self.arg_types += kinds if isinstance(kinds, list) else [kinds]

    def by_name(self, arguments: Sequence[Expr]) -> dict[str, Any]:
        remaining = iter(arguments)
        return {
            name: [next(remaining) for _ in kinds] if isinstance(kinds, list) else next(remaining)
            for name, kinds in self._fields.items()
        }


def _names_of(name: str, kind: Any) -> list[str]:
    if isinstance(kind, Named):
        return kind.names
    return [f"*{name}"] * len(kind.arg_types) if isinstance(kind, HidetMetaParamTypeList) else [name]


def script(definition: Callable[..., Any]) -> Function:
    """`hidet.script`, for functions that factories make and that call each other across files.

    Each gets a name of its own and remembers its callees, from which the compiler gathers the module.
    """
    with hidet.script_module() as module:
        function = hidet.script(definition)
    function.name = f"{function.name}_{next(_serial_numbers)}"
    function.callees = module.functions[:-1]
    parameters = inspect.signature(definition).parameters.values()
    function.parameter_names = [name for one in parameters for name in _names_of(one.name, one.annotation)]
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
