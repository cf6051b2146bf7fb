"""The program's code takes the same branches under `torch.jit.script` as it does eagerly, and makes the same transfers.

TorchScript runs no Python, so the answers are written into the function before it is compiled. It settles
`isinstance` as it compiles, which leaves alone whatever turns out to be no device. Only torch's own operators are
added, so a saved file loads anywhere.
"""

import ast
import builtins
import inspect
import os
from typing import Any, TypeGuard

import torch
from torch.jit import _recursive, frontend

from hpex_hidet._runtime import card
from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi import _alias, _callers
from hpex_hidet.gaudi._patches.replacing import Function, wrap, wrap_bound_method
from hpex_hidet.gaudi._sides import marks

_TORCH = "_torch_of_gaudi_mode"
"""A built-in name, as the program may not import torch, and TorchScript copies its globals before parsing it."""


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


def _cards_name() -> str:
    """Of the device that a tensor on the card has, in scripted code."""
    return marks.name_of(CARD) if not card.is_gpu() else str(card.device())


def _is_card(device: str) -> str:
    indices = {"", ":0", f":{os.environ.get('LOCAL_RANK', 0)}"}
    return f"str({device}) in {[_cards_name(), *sorted(name + index for name in _alias.names for index in indices)]}"


def _is_on_card(tensor: str) -> str:
    """`ops.cpp` answers this question where the card is the CPU."""
    return f"{tensor}.is_cuda" if card.is_gpu() else f"{tensor}.is_pinned({_cards_name()!r})"


def _text(device: str) -> str:
    return f"('hpu:0' if str({device}) == {_cards_name()!r} else str({device}))"


def _real(device: ast.expr) -> ast.expr:
    real = repr(str(card.device()))
    as_text = f"({real} if {_is_card('it')} else it) if isinstance(it, str) else it"
    as_device = f"{_TORCH}.device({real}) if {_is_card('it')} else it"
    return _expression(f"({as_device}) if isinstance(it, Device) else {as_text}", it=device)


def _moved(tensor: ast.expr, to: ast.expr) -> ast.expr:
    """The tensor on the side that `to` names, or is on. On a GPU, torch's own call then does that."""
    if card.is_gpu():
        return tensor
    onto_card = f"it if {_is_on_card('it')} else it.to({marks.name_of(CARD)!r})"
    onto_host = f"it.to({marks.name_of(HOST)!r}) if {_is_on_card('it')} else it"
    by_tensor = f"({onto_card}) if {_is_on_card('to')} else ({onto_host})"
    by_name = f"({onto_card}) if {_is_card('to')} else ({onto_host}) if str(to) == 'cpu' else it"
    moved = f"({by_tensor}) if isinstance(to, Tensor) else ({by_name}) if isinstance(to, (str, Device)) else it"
    return _expression(f"({moved}) if isinstance(it, Tensor) else it", it=tensor, to=to)


def _is_attribute(node: ast.expr, name: str) -> TypeGuard[ast.Attribute]:
    return isinstance(node, ast.Attribute) and node.attr == name


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.Module, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._constants = {(node.lineno, node.value) for node in ast.walk(tree) if isinstance(node, ast.Constant)}

    def _is_global(self, node: ast.expr, value: object) -> bool:
        return isinstance(node, ast.Name) and self._namespace.get(node.id) is value

    def _may_be_a_device(self, node: ast.expr) -> bool:
        if isinstance(node, ast.Call):
            return self._is_global(node.func, torch.device) or _is_attribute(node.func, "device")
        return isinstance(node, ast.Name | ast.Attribute) and not _is_attribute(node, "type")

    def _type_on(self, line: int) -> str:
        """As in eager code, a line that asks only about another of the card's names is given that name."""
        return next((name for name in ("hpu", *_callers.card_names) if (line, name) in self._constants), "hpu")

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.ctx, ast.Load) or self._is_global(node.value, torch):
            return node
        if node.attr == "type":
            kind, is_card, answer = "Device", _is_card("it"), repr(self._type_on(node.lineno))
        elif node.attr == "device" and not card.is_gpu():
            kind, is_card, answer = "Tensor", _is_on_card("it"), f"{_TORCH}.device({_cards_name()!r})"
        elif node.attr in ("is_cpu", "is_cuda"):
            kind, is_card, answer = "Tensor", _is_on_card("it"), str(node.attr[3:] in _callers.card_names)
        else:
            return node
        truth = f"it.{node.attr}"
        return _expression(
            f"({answer} if {is_card} else {truth}) if isinstance(it, {kind}) else {truth}", it=node.value
        )

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if not isinstance(method := node.func, ast.Attribute):
            is_text = ast.unparse(method) == "str" and len(node.args) == 1 and self._may_be_a_device(node.args[0])
            self.generic_visit(node)
            return (
                _expression(f"{_text('it')} if isinstance(it, Device) else str(it)", it=node.args[0])
                if is_text
                else node
            )
        node.func = method.value  # as `x.type(...)` is no question about a device
        keyword = next((keyword for keyword in node.keywords if keyword.arg == "device"), None)
        target = keyword.value if keyword else node.args[0] if node.args else None
        may_move = target is not None and (self._may_be_a_device(target) or isinstance(target, ast.Constant))
        self.generic_visit(node)
        method.value, node.func = node.func, method
        if method.attr == "cpu" and not node.args:
            method.value = _moved(method.value, _expression("'cpu'"))
        elif method.attr in ("to", "type_as") and may_move:  # the factories take "hpu" already, at its dispatch key
            method.value = _moved(method.value, target := keyword.value if keyword else node.args[0])
            if keyword:
                keyword.value = _real(target)
            else:
                node.args[0] = _real(target)
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        is_equality = len(node.ops) == 1 and isinstance(node.ops[0], ast.Eq | ast.NotEq)
        may_be_devices = all(map(self._may_be_a_device, (node.left, *node.comparators)))
        self.generic_visit(node)
        if not (is_equality and may_be_devices):
            return node
        sign = "==" if isinstance(node.ops[0], ast.Eq) else "!="
        template = f"{_text('a')} {sign} {_text('b')} if isinstance(a, Device) else a {sign} b"
        return _expression(template, a=node.left, b=node.comparators[0])


def _parse_def(original: Function) -> Function:
    def wrapper(function: Any) -> Any:
        parsed = original(function)
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        if _callers.sees_a_gaudi(namespace):
            _Rewriter(parsed.ast, namespace).visit(parsed.ast)
        return parsed

    return wrapper


def _for_script(value: Any) -> Any:
    """A device loses its identity on the way in."""
    return marks.onto(CARD) if value is CARD else value


def _calling(original: Function) -> Function:
    def wrapper(self: Any, /, *arguments: Any, **keywords: Any) -> Any:
        return original(self, *map(_for_script, arguments), **{name: _for_script(v) for name, v in keywords.items()})

    return wrapper


def _scripting_a_module(original: Function) -> Function:
    def wrapper(module: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        scripted = original(module, *arguments, **keywords)
        for name, value in vars(module).items():
            if value is CARD and scripted._c.hasattr(name):
                scripted._c.setattr(name, _for_script(value))
        return scripted

    return wrapper


def install() -> None:
    setattr(builtins, _TORCH, torch)
    wrap(frontend, "parse_def", _parse_def)
    wrap(_recursive, "create_script_module_impl", _scripting_a_module)
    for scripted in (torch._C.ScriptFunction, torch._C.ScriptMethod):
        wrap_bound_method(scripted, "__call__", _calling)
