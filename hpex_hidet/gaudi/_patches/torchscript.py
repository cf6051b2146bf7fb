"""The program's code takes the same branches under `torch.jit.script` as it does eagerly, and can name the card there.

TorchScript runs no Python, so the answers are written into the function before it is compiled. It settles
`isinstance` as it compiles, which leaves alone whatever turns out to be no device.
"""

import ast
import inspect
import os
from typing import Any, TypeGuard

import torch
from torch.jit import frontend

from hpex_hidet._runtime import card
from hpex_hidet.gaudi import _alias, _callers
from hpex_hidet.gaudi._patches.replacing import Function, wrap

_library = torch.library.Library("hpex_hidet_script", "DEF")


def _may_have_effects(node: ast.AST) -> bool:
    """A call in the program's own text, other than of `torch.device`."""
    return isinstance(node, ast.Call) and node.col_offset > 0 and not ast.unparse(node.func).endswith("device")


def _expression(template: str, **parts: ast.expr) -> ast.expr:
    """The template, with `parts` in the place of their names. Its own nodes point at the start of the source."""
    for name, part in reversed(list(parts.items())):
        if any(map(_may_have_effects, ast.walk(part))):  # a comprehension makes it run only once
            template, parts[f"{name}_value"] = f"[({template}) for {name} in [{name}_value]][0]", parts.pop(name)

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


def _is_attribute(node: ast.expr, name: str) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and node.attr == name


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._constants = {(node.lineno, node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}
        self._has_torch = namespace.get("torch") is torch

    @property
    def _asks_python(self) -> bool:
        """Where the card is the CPU, only Python can tell its tensors from the host's, or move one across."""
        return self._has_torch and not card.is_gpu()

    def _may_be_a_device(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Call):
            return isinstance(node, ast.Name | ast.Attribute) and not _is_attribute(node, "type")
        is_imported = isinstance(node.func, ast.Name) and self._namespace.get(node.func.id) is torch.device
        return is_imported or _is_attribute(node.func, "device")

    def _may_name_the_card(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Constant):
            return node.value in _spellings()
        is_a_tensors = _is_attribute(node, "device") and ast.unparse(node) != "self.device"
        return self._may_be_a_device(node) and not is_a_tensors

    def _real(self, device: ast.expr) -> ast.expr:
        real, is_the_card = repr(str(card.device())), f"str(it) in {_spellings()}"
        template = f"({real} if {is_the_card} else it) if isinstance(it, str) else it"
        if self._has_torch:
            template = f"(torch.device({real}) if {is_the_card} else it) if isinstance(it, Device) else {template}"
        return _expression(template, it=device)

    def _moved(self, tensor: ast.expr, device: ast.expr) -> ast.expr:
        if not self._asks_python:
            return tensor
        is_a_side = f"str(to) in {_spellings()} or (isinstance(to, str) and to == 'cpu')"
        move = f"torch.ops.hpex_hidet_script.to(it, str(to)) if {is_a_side} else it"
        applies = "isinstance(it, Tensor) and isinstance(to, (str, Device))"
        return _expression(f"({move}) if {applies} else it", it=tensor, to=device)

    def _type(self, node: ast.Attribute) -> ast.expr:
        """As in eager code, a line that asks only about another of the card's names is given that name."""
        real, on_the_line = _alias.real_type("hpu"), {value for line, value in self._constants if line == node.lineno}

        def answer(names: list[str]) -> str:
            return repr(next((name for name in names if name in on_the_line), "hpu"))

        names = ["hpu", *sorted(_callers.card_names)]
        guess = answer(names if card.is_gpu() else [*names, "cpu"])
        template = f"({guess} if {{0}}.type == {real!r} else {{0}}.type) if isinstance({{0}}, Device) else {{0}}.type"
        if not (self._asks_python and _is_attribute(node.value, "device")):
            return _expression(template.format("it"), it=node.value)
        of_a_tensor = f"{answer(names)} if torch.ops.hpex_hidet_script.is_on_card(it) else it.device.type"
        template = f"({of_a_tensor}) if isinstance(it, Tensor) else {template.format('it.device')}"
        return _expression(template, it=node.value.value)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        return self._type(node) if node.attr == "type" and isinstance(node.ctx, ast.Load) else node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(method := node.func, ast.Attribute):
            return self.generic_visit(node)
        node.func = method.value  # as `x.type(...)` is no question about a device
        self.generic_visit(node)
        method.value, node.func = node.func, method
        if method.attr == "cpu" and not node.args:
            method.value = self._moved(method.value, _expression("'cpu'"))
        elif method.attr == "to":  # the factories take "hpu" already, at its dispatch key
            self._transfer(node, method)
        return node

    def _transfer(self, call: ast.Call, method: ast.Attribute) -> None:
        keyword = next((keyword for keyword in call.keywords if keyword.arg == "device"), None)
        device = keyword.value if keyword else call.args[0] if call.args else None
        if device and (self._may_name_the_card(device) or ast.unparse(device) == "'cpu'"):
            method.value = self._moved(method.value, device)
            if keyword:
                keyword.value = self._real(device)
            else:
                call.args[0] = self._real(device)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_equality = len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        may_be_devices = all(map(self._may_be_a_device, (node.left, *node.comparators)))
        self.generic_visit(node)
        if not (is_equality and may_be_devices):
            return node
        a, b = node.left, node.comparators[0]
        is_named = " or ".join(f"str({name}) in {_spellings()}" for name in "ab")
        are_card = f"({is_named}) and {self._is_card('a', a)} and {self._is_card('b', b)}"
        truth, amendment = ("a == b", "or") if isinstance(node.ops[0], ast.Eq) else ("a != b", "and not")
        template = f"({truth} {amendment} ({are_card})) if isinstance(a, Device) else {truth}"
        return _expression(template, a=self._named(a), b=self._named(b))

    def _is_card(self, name: str, device: ast.expr) -> str:
        """A variable that holds the real device may have it from a tensor on the card."""
        real, is_named = _alias.real_type("hpu"), f"str({name}) in {_spellings()}"
        if self._asks_python and not isinstance(device, ast.Name):
            return is_named
        return f"({is_named} or str({name})[:{len(real)}] == {real!r})"

    def _named(self, device: ast.expr) -> ast.expr:
        """A tensor's device, as "hpu" if that is where it is."""
        if not (self._asks_python and _is_attribute(device, "device")):
            return device
        named = "torch.device('hpu') if torch.ops.hpex_hidet_script.is_on_card(it) else it.device"
        return _expression(f"({named}) if isinstance(it, Tensor) else it.device", it=device.value)


def _parse_def(original: Function) -> Function:
    def wrapper(function: Any) -> Any:
        parsed = original(function)
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        if _callers.sees_a_gaudi(namespace):
            _Rewriter(parsed.ast, namespace).visit(parsed.ast)
        return parsed

    return wrapper


def install() -> None:
    _library.define("is_on_card(Tensor tensor) -> bool")
    _library.define("to(Tensor(a) tensor, str device) -> Tensor(a)")
    _library.impl("is_on_card", lambda tensor: tensor.device is card.device(), "CompositeImplicitAutograd")
    _library.impl("to", lambda tensor, device: tensor.to(device), "CompositeImplicitAutograd")
    wrap(frontend, "parse_def", _parse_def)
