"""Modules that multiply an activation by something, as a gated MLP does.

Their `forward` is traced, and written again with one call for the two steps. The trace gets the module's children and
its numbers only as symbols, so a later change to them counts.
"""

import dis
import functools
import inspect
import operator
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from hpex_hidet.integrations.transformers import _activations, _probing
from hpex_hidet.integrations.transformers._modules import Finding, Replacement, replacement_of

_WRITES = "iadd", "isub", "imul", "itruediv", "setitem"
_UNTRACED = "JUMP", "WITH", "DEREF", "IMPORT", "POP_TOP", "STORE_ATTR", "STORE_GLOBAL", "STORE_SUBSCR"
"""Parts of the names of bytecodes."""


class _Parts(NamedTuple):
    """The names of what a module's `forward` may use."""

    children: tuple[str, ...]
    activations: tuple[str, ...]
    numbers: tuple[str, ...]


def _trace(forward: Callable[..., Any], parts: _Parts) -> fx.Graph:
    tracer = fx.proxy.GraphAppendingTracer(graph := fx.Graph())

    def child(name: str) -> Callable[..., fx.Proxy]:
        return lambda *arguments, **keywords: tracer.create_proxy("call_module", name, arguments, keywords)

    x = tracer.create_proxy("placeholder", _probing.required_parameters(forward)[1], (), {})
    numbers = {name: tracer.create_proxy("get_attr", name, (), {}) for name in parts.numbers}
    module = SimpleNamespace(**{name: child(name) for name in parts.children}, **numbers)
    graph.output(tracer.create_arg(forward(module, x)))
    for unused in (proxy.node for proxy in numbers.values() if not proxy.node.users):
        graph.erase_node(unused)
    return graph


def _writes_in_place(node: fx.Node) -> bool:
    """Then the activation could not wait for its product."""
    name = node.target if isinstance(node.target, str) else node.target.__name__
    is_call = node.op in ("call_function", "call_method")
    return is_call and (name.endswith("_") or name in _WRITES or bool(node.kwargs.get("inplace")))


def _whole_of(gate: Any, up: Any) -> fx.Node | None:
    """The tensor whose halves they are, if they have no other use."""
    if not all(
        isinstance(half, fx.Node) and half.target is operator.getitem and len(half.users) == 1 for half in (gate, up)
    ):
        return None
    chunk = gate.args[0]
    if (gate.args, up.args) != ((chunk, 0), (chunk, 1)) or chunk.target not in ("chunk", torch.chunk):
        return None
    return chunk.args[0] if (*chunk.args[1:], *chunk.kwargs.values()) == (2, -1) else None


def _is_activation_call(node: Any, parts: _Parts) -> bool:
    if not (isinstance(node, fx.Node) and len(node.users) == len(node.args) == 1):
        return False
    return node.target is nn.functional.silu or (node.op == "call_module" and node.target in parts.activations)


def _fuse(graph: fx.Graph, product: fx.Node, parts: _Parts) -> bool:
    orders: list[Any] = [product.args, product.args[::-1]]
    activated, up = next((order for order in orders if _is_activation_call(order[0], parts)), (None, None))
    if activated is None or not isinstance(up, fx.Node) or up is activated:
        return False
    whole = _whole_of(gate := activated.args[0], up)
    tensors = (whole,) if whole else (gate, up)
    with graph.inserting_before(product):
        if activated.op == "call_module":
            fused = graph.call_function(_activations.gated, (graph.create_node("get_attr", activated.target), *tensors))
        else:
            fused = graph.call_function(_activations.gated_by_silu, tensors)
    product.replace_all_uses_with(fused)
    for node in (product, activated, *([gate, up, gate.args[0]] if whole else [])):
        if not node.users:
            graph.erase_node(node)
    return True


def _is_only_arithmetic(forward: Any) -> bool:
    """A trace would lose a branch, a `with`, a side effect, and the backward of a Function."""

    def is_torchs(value: object) -> bool:
        return isinstance(value, ModuleType) and value.__name__.partition(".")[0] == "torch"

    steps = list(dis.get_instructions(forward))
    named = [forward.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
    return all(map(is_torchs, named)) and not any(part in step.opname for step in steps for part in _UNTRACED)


@functools.cache
def _replacement(stock: Callable[..., Any], parts: _Parts) -> Replacement | None:
    if not _is_only_arithmetic(stock):
        return None
    try:
        graph = _trace(stock, parts)
    except Exception:  # it uses something else of the module
        return None
    products = [node for node in graph.nodes if node.target is operator.mul]
    if any(map(_writes_in_place, graph.nodes)) or not sum(_fuse(graph, node, parts) for node in products):
        return None
    code = graph.python_code("self")
    exec(compile(code.src, f"<hpex_hidet's {stock.__qualname__}>", "exec"), code.globals)
    return Replacement("gate", {"forward": code.globals["forward"]})


def _is_confirmed(module: nn.Module, replacement: Replacement, parts: _Parts) -> bool:
    """With children that are each another function, at any width, and in float64, which our kernels leave alone."""

    def child(number: int) -> Callable[..., Tensor]:
        return lambda x, *others, **keywords: (x * number + 1).sin()

    children = {name: child(number) for number, name in enumerate(parts.children, 1)}
    twin = SimpleNamespace(**children, **{name: vars(module)[name] for name in parts.numbers} | {"training": False})
    with _probing.undisturbed():
        x = _probing.numbers(2, 3, 8).double()
        expected, found = (_probing.outcome(f, twin, x) for f in (type(module).forward, replacement.members["forward"]))
        return isinstance(expected, Tensor) and _probing.agree(found, expected)


def _is_activation(module: nn.Module) -> bool:
    replacement = replacement_of(module) or _activations.examine(module)
    return isinstance(replacement, Replacement) and "hpex_hidet_activation" in replacement.members


def _may_be_gated(module: nn.Module, activations: tuple[str, ...]) -> bool:
    """The trace would lose a decorator, or an optional argument."""
    forward = type(module).forward
    if not hasattr(forward, "__code__") or hasattr(forward, "__wrapped__"):
        return False
    has_one_input = len(inspect.signature(forward).parameters) == len(_probing.required_parameters(forward)) == 2
    return has_one_input and bool({*activations, "silu"} & {*forward.__code__.co_names})


def examine(module: nn.Module) -> Finding:
    children = {name: child for name, child in module._modules.items() if child is not None}
    activations = tuple(name for name, child in children.items() if _is_activation(child))
    if not _may_be_gated(module, activations):
        return None
    numbers = tuple(name for name, value in vars(module).items() if isinstance(value, int | float))
    replacement = _replacement(type(module).forward, parts := _Parts(tuple(children), activations, numbers))
    return replacement if replacement and _is_confirmed(module, replacement, parts) else None
