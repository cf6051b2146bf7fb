"""Walks and rewrites Hidet's IR. Hidet's own rewriter would fold `x * 0.0` as it rebuilt a node."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from hidet.ir.expr import Call, Constant, Expr, Neg, Var
from hidet.ir.stmt import BlackBoxStmt, Stmt


def _fields(node: Any) -> list[tuple[str, Any]]:
    if isinstance(node, Var | Constant) or not isinstance(node, Expr | Stmt):
        return []
    return [(name, value) for name, value in vars(node).items() if isinstance(value, Expr | Stmt | tuple | list)]


def nodes(root: Any) -> Iterator[Any]:
    waiting = [root]
    while waiting:
        if isinstance(node := waiting.pop(), tuple | list):
            waiting += reversed(node)
        else:
            yield node
            waiting += [value for _, value in reversed(_fields(node))]


def is_test(node: Any) -> bool:
    return isinstance(node, Call) and node.func_var.name in ("script::in_bounds", "script::holds")


def has_test(root: Any) -> bool:
    return any(map(is_test, nodes(root)))


def text(node: Any) -> str:
    """Of a statement that is given as text."""
    return node.template_string if isinstance(node, BlackBoxStmt) else ""


def operands(operation: Any) -> tuple[Expr, ...]:
    return (operation.a,) if isinstance(operation, Neg) else (operation.a, operation.b)


def replaced(node: Any, **fields: Any) -> Any:
    if all(value is getattr(node, name) for name, value in fields.items()):
        return node
    vars(other := copy.copy(node)).update(fields)
    return other


def with_children(node: Any, rewrite: Callable[[Any], Any]) -> Any:
    """The node itself, if `rewrite` changes none of them."""
    if isinstance(node, tuple | list):
        items = [rewrite(item) for item in node]
        return node if all(new is old for new, old in zip(items, node, strict=True)) else tuple(items)
    return replaced(node, **{name: rewrite(value) for name, value in _fields(node)})
