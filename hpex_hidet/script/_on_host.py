"""Expressions of a kernel's sizes as Python, for the host to work out before a launch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hidet.ir import expr

from hpex_hidet.script import _values as values
from hpex_hidet.script._errors import Mistake

_TEMPLATES: dict[Any, str] = {
    expr.Add: "({0} + {1})",
    expr.Sub: "({0} - {1})",
    expr.Multiply: "({0} * {1})",
    expr.LessThan: "({0} < {1})",
    expr.LessEqual: "({0} <= {1})",
    expr.Equal: "({0} == {1})",
    expr.NotEqual: "({0} != {1})",
    expr.LogicalAnd: "({0} and {1})",
    expr.BitwiseAnd: "({0} & {1})",
    expr.BitwiseOr: "({0} | {1})",
    expr.BitwiseXor: "({0} ^ {1})",
    expr.LeftShift: "({0} << {1})",
    expr.RightShift: "({0} >> {1})",
    expr.Neg: "(-{0})",
    expr.LogicalNot: "(not {0})",
    # Through lambdas, as the launcher gives no built-ins and an operand may be long.
    "script::max_int": "(lambda x, y: x if x > y else y)({0}, {1})",
    "script::min_int": "(lambda x, y: x if x < y else y)({0}, {1})",
    "script::floor_divide_int": "(lambda x, y: y and x // y)({0}, {1})",
    "script::modulo_int": "(lambda x, y: y and x % y)({0}, {1})",
    "script::shift_left": "(lambda x, y: x << y if 0 <= y < 64 else 0)({0}, {1})",
    "script::shift_right": "(lambda x, y: x >> (y if 0 <= y < 64 else 63))({0}, {1})",
    "script::fabs": "(lambda x: x if x > 0 else -x)({0})",
    **{f"script::power<{power}>": f"({{0}} ** {power})" for power in range(1, 5)},
}


def as_python(value: Any, positions: Mapping[expr.Var, int]) -> str:
    """In terms of `a`, the program's arguments."""
    value = values.plain(value)
    if not isinstance(value, expr.Expr):
        return f"({value!r})".replace("inf", "1e999").replace("nan", "1e999 * 0")
    if isinstance(value, expr.Var):
        return f"a[{positions[value]}]"
    if isinstance(value, expr.Cast) and (values.kind(value), values.kind(value.expr)) != (int, float):
        template, operands = "({0} != 0)" if values.kind(value) is bool else "{0}", [value.expr]
    elif isinstance(value, expr.IfThenElse):
        template, operands = "({1} if {0} else {2})", [value.cond, value.then_expr, value.else_expr]
    elif isinstance(value, expr.Call) and value.func_var.name in _TEMPLATES:
        template, operands = _TEMPLATES[value.func_var.name], value.args
    elif isinstance(value, expr.Div | expr.Mod) and values.kind(value) is int:  # Hidet's, of sizes
        operator = "floor_divide" if isinstance(value, expr.Div) else "modulo"
        template, operands = _TEMPLATES[f"script::{operator}_int"], [value.a, value.b]
    elif type(value) in _TEMPLATES:
        template, operands = _TEMPLATES[type(value)], [value.a, *([value.b] if hasattr(value, "b") else [])]
    else:
        raise Mistake("the host works this out before the launch, and has only comparisons and integer arithmetic")
    return template.format(*(as_python(operand, positions) for operand in operands))


def as_test(condition: Any, scalars: Sequence[expr.Var]) -> Callable[[Sequence[Any]], bool]:
    """A function of a call's scalars."""
    text = as_python(condition, {scalar: position for position, scalar in enumerate(scalars)})
    return eval(f"lambda a: {text}", {"__builtins__": {}})
