"""The program's code takes the same branches under `torch.jit.script` as it does eagerly, and can name the card there.

TorchScript runs no Python, so the answers are written into the function before it is compiled. It settles
`isinstance` as it compiles, which leaves alone whatever turns out to be no device.
"""

import ast
import inspect
import os
from typing import Any

import torch
from torch.jit import frontend

from hpex_hidet._runtime import card
from hpex_hidet.gaudi import _alias, _callers
from hpex_hidet.gaudi._patches.replacing import Function, wrap


def _expression(template: str, **parts: ast.expr) -> ast.expr:
    """The template, with `parts` in the place of their names. Its own nodes point at the start of the source."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return parts.get(node.id, node)

    tree = ast.parse(template, mode="eval").body
    for node in ast.walk(tree):
        node.col_offset = 0  # type: ignore[attr-defined]
    return Filler().visit(tree)


def _spellings() -> list[str]:
    indices = {"", ":0", f":{os.environ.get('LOCAL_RANK', 0)}"}
    return sorted(name + index for name in _alias.names for index in indices)


def _is_attribute(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == name


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._constants = {(node.lineno, node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}

    def _answer(self, line: int) -> str:
        """As in eager code, a line that asks only about another of the card's names is given that name."""
        others = [_alias.real_type("hpu")] if not card.is_gpu() else []
        names = ["hpu", *others, *sorted(_callers.card_names)]
        return next((name for name in names if (line, name) in self._constants), "hpu")

    def _real(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.Constant) and node.value in _spellings():
            return ast.copy_location(ast.Constant(str(card.device())), node)
        is_tensors_own = _is_attribute(node, "device") and ast.unparse(node) != "self.device"
        if is_tensors_own or not self._may_be_a_device(node):
            return node
        real, is_the_card = repr(str(card.device())), f"str(it) in {_spellings()}"
        template = f"({real} if {is_the_card} else it) if isinstance(it, str) else it"
        if self._namespace.get("torch") is torch:
            template = f"(torch.device({real}) if {is_the_card} else it) if isinstance(it, Device) else {template}"
        return _expression(template, it=node)

    def _may_be_a_device(self, node: ast.expr) -> bool:
        """Other calls are left alone, as the rewritten code would repeat them."""
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Name | ast.Attribute) and not _is_attribute(node, "type")
        is_imported = isinstance(node.func, ast.Name) and self._namespace.get(node.func.id) is torch.device
        return is_imported or _is_attribute(node.func, "device")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if node.attr != "type" or not isinstance(node.ctx, ast.Load):
            return node
        answer = f"{self._answer(node.lineno)!r} if truth == {_alias.real_type('hpu')!r} else truth"
        return _expression(f"({answer}) if isinstance(it, Device) else truth", it=node.value, truth=node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if _is_attribute(function := node.func, "type"):  # the method of tensors
            node.func = function.value  # type: ignore[attr-defined]
            self.generic_visit(node)
            function.value, node.func = node.func, function  # type: ignore[attr-defined]
            return node
        self.generic_visit(node)
        if _is_attribute(function, "to"):  # the factories take "hpu" already, at its dispatch key
            node.args[:1] = map(self._real, node.args[:1])
            for keyword in node.keywords:
                if keyword.arg == "device":
                    keyword.value = self._real(keyword.value)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_equality = len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        may_be_devices = all(map(self._may_be_a_device, (node.left, *node.comparators)))
        self.generic_visit(node)
        if not (is_equality and may_be_devices):
            return node
        real, names = _alias.real_type("hpu"), _spellings()
        is_card = {side: f"(str({side}) in {names} or str({side})[:{len(real)}] == {real!r})" for side in "ab"}
        are_card = f"(str(a) in {names} or str(b) in {names}) and {is_card['a']} and {is_card['b']}"
        answer = f"truth or ({are_card})" if isinstance(node.ops[0], ast.Eq) else f"truth and not ({are_card})"
        template = f"({answer}) if isinstance(a, Device) else truth"
        return _expression(template, a=node.left, b=node.comparators[0], truth=node)


def _parse_def(original: Function) -> Function:
    def wrapper(function: Any) -> Any:
        parsed = original(function)
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        if _callers.sees_a_gaudi(namespace):
            _Rewriter(parsed.ast, namespace).visit(parsed.ast)
        return parsed

    return wrapper


def install() -> None:
    wrap(frontend, "parse_def", _parse_def)
