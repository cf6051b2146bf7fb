"""A kernel's values, and Python's operators on them.

What is known at compile time stays a Python object. Anything else is a Hidet expression of one of four kinds: bool,
a 64-bit int, a 32-bit float, or a CPU vector of floats. Hidet's own operators are C's, and fold `x * 0.0` to zero, so
expressions are built here instead.
"""

import ast
import math
import numbers
import operator
from collections.abc import Callable
from typing import Any

import torch
from hidet.ir import expr
from hidet.ir.dtypes import boolean, f32, i64
from hidet.ir.expr import Constant, Expr, Var
from hidet.ir.tools import infer_type
from hidet.ir.type import FuncType

from _hpex_kernels.lib.cpu.vector import splat, vec
from hpex_hidet.script._errors import Mistake


class Vector:
    """The kind of `x[i : i + lanes()]` on the CPU."""


TYPES: dict[type, Any] = {bool: boolean, int: i64, float: f32, Vector: vec}
"""Each kind converts to those after it."""
_FLOAT32_MAX = torch.finfo(torch.float32).max
_LARGEST_MULTIPLIED_POWER = 4
_ROUNDINGS = {f"script::{name}" for name in ("floor", "ceil", "trunc", "rint")}

_PYTHON: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
    ast.LShift: operator.lshift,
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_ARITHMETIC = {ast.Add: expr.Add, ast.Sub: expr.Sub, ast.Mult: expr.Multiply}
_BITWISE: dict[type, Any] = {
    ast.LShift: expr.LeftShift,
    ast.RShift: expr.RightShift,
    ast.BitAnd: expr.BitwiseAnd,
    ast.BitOr: expr.BitwiseOr,
    ast.BitXor: expr.BitwiseXor,
}
_COMPARISONS: dict[type, Any] = {
    ast.Eq: expr.Equal,
    ast.NotEq: expr.NotEqual,
    ast.Lt: expr.LessThan,
    ast.LtE: expr.LessEqual,
}
_MIRRORED: dict[type, type] = {ast.Gt: ast.Lt, ast.GtE: ast.LtE}


def plain(value: Any) -> Any:
    """Hidet's and NumPy's constants as Python's, and lists as tuples, which a run-time loop cannot append to."""
    if isinstance(value, Constant):
        return value.value
    if type(value) in (list, tuple, torch.Size):
        return tuple(map(plain, value))
    if type(value) not in (bool, int, float) and isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value


def is_number(value: Any) -> bool:
    return isinstance(value, Expr | int | float)


def varies(value: Any) -> bool:
    """Whether it is, or holds, a number that is known only at run time."""
    return any(map(varies, value)) if isinstance(value, tuple) else isinstance(value, Expr)


def describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return "a tensor that is not an argument of the kernel"
    if is_number(value):
        name = kind(value).__name__.lower()
        return f"a run-time {name}" if isinstance(value, Expr) else f"the {name} {value}"
    return str(getattr(value, "description", "None" if value is None else f"a {type(value).__name__}"))


def kind(value: Any) -> type:
    if not is_number(value):
        raise Mistake(f"expected a number, got {describe(value)}")
    if not isinstance(value, Expr):
        return type(value)
    found = infer_type(value)
    return Vector if found is vec else bool if found == boolean else float if found.is_float() else int


def widest(*kinds: type) -> type:
    return max(kinds, key=list(TYPES).index)


def _constant(wanted: type, value: Any) -> Expr:
    if wanted is int and not -(2**63) <= value < 2**63:
        raise Mistake(f"an int must fit in 64 bits, got {value}")
    if wanted is float and abs(value) > _FLOAT32_MAX * (1 + 2**-25):
        value = math.inf if value > 0 else -math.inf
    return Constant(wanted(value), TYPES[wanted])


def is_rounded_float(value: Any) -> bool:
    """Such an int still has the float inside it, which may be NaN or beyond 2**63, until a variable takes it."""
    is_cast_call = isinstance(value, expr.Cast) and isinstance(value.expr, expr.Call) and kind(value) is int
    return is_cast_call and value.expr.func_var.name in _ROUNDINGS


def convert(wanted: type, value: Any) -> Expr:
    if (found := kind(value)) is Vector and wanted is not Vector:
        raise Mistake(f"expected one {wanted.__name__}, got a vector; sum, max and min reduce one")
    if wanted is Vector:
        return value if found is Vector else splat(convert(float, value))
    if not isinstance(value, Expr):
        return _constant(wanted, value)
    if wanted is float and is_rounded_float(value):  # the trip through an int would lose NaN and all beyond 2**63
        return value.expr
    return value if found is wanted else expr.Cast(value, TYPES[wanted])


def rounded(name: str, value: Any) -> Any:
    """An int, as in Python. A vector has only floats."""
    if kind(value) in (bool, int):
        return value
    whole = maths(name, value)
    return whole if kind(value) is Vector else convert(int, whole)


def integer(what: str, value: Any) -> Any:
    if not is_number(value) or kind(value) not in (int, bool):
        hint = "; `/` always gives a float, and `//` an int" if is_number(value) else ""
        raise Mistake(f"{what} must be an int, got {describe(value)}{hint}")
    return convert(int, value) if isinstance(value, Expr) else int(value)


def constant_integer(what: str, value: Any, least: int = 1) -> int:
    if isinstance(number := integer(what, value), Expr):
        raise Mistake(
            f"{what} must be known at compile time; use a keyword-only parameter, a global or a name assigned once"
        )
    if number < least:
        raise Mistake(f"{what} must be at least {least}, got {number}")
    return number


def truth(value: Any) -> Any:
    if isinstance(value, Expr):
        return convert(bool, value)
    if hasattr(value, "description") or isinstance(value, torch.Tensor):
        raise Mistake(f"expected a condition, got {describe(value)}")
    return bool(value)


def from_header(name: str, result: Any, *arguments: Expr) -> Expr:
    """Calls a function of `script.h`. `result` is a kind or a Hidet type."""
    signature = FuncType([infer_type(argument) for argument in arguments], TYPES.get(result, result))
    return expr.Call(Var(None, signature, name=f"script::{name}"), arguments)


def _common(a: Any, b: Any, least: type = int) -> tuple[type, Expr, Expr]:
    shared = widest(kind(a), kind(b), least)
    return shared, convert(shared, a), convert(shared, b)


def _floor_division(op: type, a: Any, b: Any) -> Expr:
    shared, left, right = _common(a, b)
    if shared is Vector:
        raise Mistake("// and % do not work on vectors")
    if shared is int and isinstance(b, int):
        if b == 0:
            raise Mistake("division by zero")
        if b > 0 and b.bit_count() == 1:
            return binary(ast.BitAnd, left, b - 1) if op is ast.Mod else binary(ast.RShift, left, b.bit_length() - 1)
    return from_header(f"{'modulo' if op is ast.Mod else 'floor_divide'}_{shared.__name__}", shared, left, right)


def _power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int | float) and exponent in range(1, _LARGEST_MULTIPLIED_POWER + 1):
        shared = widest(kind(base), kind(exponent), int)
        return from_header(f"power<{int(exponent)}>", shared, convert(shared, base))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return maths("sqrt", base) if exponent > 0 else binary(ast.Div, 1, maths("sqrt", base))
    if widest(kind(base), kind(exponent), int) is int and not (isinstance(exponent, int) and exponent < 0):
        return from_header("power_int", int, convert(int, base), convert(int, exponent))
    return maths("pow", base, exponent)


def _shift(op: type, number: Expr, count: Expr) -> Expr:
    """C leaves a count outside the width undefined, and x86 takes it modulo 64."""
    if isinstance(count, Constant) and count.value < 0:
        raise Mistake("negative shift count")
    if isinstance(count, Constant) and count.value < 64:
        return _BITWISE[op](number, count)
    return from_header("shift_left" if op is ast.LShift else "shift_right", int, number, count)


def _comparison(op: type, a: Any, b: Any) -> Any:
    if op in _MIRRORED:
        return _comparison(_MIRRORED[op], b, a)
    if op in (ast.NotEq, ast.NotIn) and (isinstance(a, tuple) or isinstance(b, tuple)):
        return negation(_comparison(ast.Eq if op is ast.NotEq else ast.In, a, b))
    if op is ast.In and isinstance(b, tuple):
        return negation(both(*(binary(ast.NotEq, a, item) for item in b)))
    if op is ast.Eq and isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and both(*(binary(op, *pair) for pair in zip(a, b, strict=True)))
    shared, left, right = _common(a, b, bool)
    if shared is Vector:
        raise Mistake("vectors cannot be compared; use min, max and abs, or single elements")
    return _COMPARISONS[op](left, right)


def binary(op: type, a: Any, b: Any) -> Any:
    """`op` is one of `ast`'s operators."""
    if op not in _PYTHON:
        raise Mistake("a kernel has no `@`; write the loop")
    if op in (ast.Is, ast.IsNot):
        return _PYTHON[op](a, b)
    for operand in (a, b):
        if hasattr(operand, "description") or isinstance(operand, torch.Tensor):
            raise Mistake(f"expected a number, got {describe(operand)}")
    if not varies((a, b)) or (op in (ast.Add, ast.Mult) and tuple in (type(a), type(b))):
        return _PYTHON[op](a, b)
    if op in _ARITHMETIC:
        shared, left, right = _common(a, b)
        if shared is int and isinstance(b, int) and b == (op is ast.Mult):
            return left
        if shared is int and isinstance(a, int) and a == (op is ast.Mult) and op is not ast.Sub:
            return right
        return _ARITHMETIC[op](left, right)
    if op is ast.Div:
        return expr.Div(*_common(a, b, float)[1:])
    if op in (ast.FloorDiv, ast.Mod):
        return _floor_division(op, a, b)
    if op is ast.Pow:
        return _power(a, b)
    if op in _BITWISE:
        left, right = (convert(int, integer("each side of a bit operation", side)) for side in (a, b))
        if op in (ast.LShift, ast.RShift):
            return _shift(op, left, right)
        return convert(widest(kind(a), kind(b)), _BITWISE[op](left, right))
    return _comparison(op, a, b)


def add(a: Any, b: Any) -> Any:
    return binary(ast.Add, a, b)


def subtract(a: Any, b: Any) -> Any:
    return binary(ast.Sub, a, b)


def multiply(a: Any, b: Any) -> Any:
    return binary(ast.Mult, a, b)


def less(a: Any, b: Any) -> Any:
    return binary(ast.Lt, a, b)


def negation(value: Any) -> Any:
    return expr.LogicalNot(condition) if isinstance(condition := truth(value), Expr) else not condition


def both(*conditions: Any) -> Any:
    result: Any = True
    for condition in conditions:
        if condition is False:
            return False
        if condition is not True:
            result = condition if result is True else expr.LogicalAnd(result, condition)
    return result


def unary(op: type, value: Any) -> Any:
    if op is ast.Not:
        return negation(value)
    if op is ast.Invert:
        if kind(value) is bool:
            raise Mistake("`~` on a bool means one thing in Python and another in torch; write `not`")
        return subtract(-1, integer("the operand of ~", value))
    if not isinstance(value, Expr):
        return -kind(value)(value) if op is ast.USub else +value
    number = convert(widest(kind(value), int), value)
    return expr.Neg(number) if op is ast.USub else number


def select(condition: Expr, then: Any, otherwise: Any) -> Expr:
    return expr.IfThenElse(condition, *_common(then, otherwise, bool)[1:])


def extreme(name: str, a: Any, b: Any) -> Any:
    """`min` or `max`. As in torch, a NaN wins."""
    if not varies((a, b)):
        shared = widest(kind(a), kind(b))
        return math.nan if a != a or b != b else shared(min(a, b) if name == "min" else max(a, b))
    shared, left, right = _common(a, b)
    return from_header(f"{name}_int" if shared is int else name, shared, left, right)


def maths(name: str, *arguments: Any) -> Expr:
    """A function of floats, applied to each lane of a vector."""
    shared = widest(float, *map(kind, arguments))
    return from_header(name, shared, *(convert(shared, argument) for argument in arguments))
