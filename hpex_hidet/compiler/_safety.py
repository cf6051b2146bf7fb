"""Whether a replacement leaves the rest of the graph as it was. Dynamo's graphs still change tensors in place."""

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from hpex_hidet._ops._core import checks, fallback
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._replacement import STAND_INS, Replacement

_GRADIENT_SWITCHES = {"_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode"}
_SHAPING = {*nodes.VIEWS.split(), "repeat_interleave"}


def is_pure(node: Node) -> bool:
    call = nodes.read(node)
    return node.target in STAND_INS or bool(call.name and not call.in_place and call.name != "dropout")


def _with_dependants(root: Node, replacement: Replacement, operands: Collection[Node]) -> set[Node] | None:
    """Its nodes, and those that only they need, such as a mask made from `ones_like(scores)`. None if one must stay."""
    going = set(replacement.nodes)
    waiting = list(going - {root, replacement.second})
    while waiting:
        for user in waiting.pop().users.keys() - going:
            if not is_pure(user) or user > root:
                return None
            going.add(user)
            waiting.append(user)
    return None if going.intersection(operands) else going


def _storages(inputs: Collection[Node]) -> set[int]:
    return {nodes.storage(node) for node in inputs if nodes.is_tensor(node)}


def _written_by(node: Node) -> set[int]:
    inputs = [] if is_pure(node) else [*filter(nodes.is_tensor, node.all_input_nodes)]
    is_opaque = isinstance(node.target, torch._ops.HigherOrderOperator)
    return _storages([one for one in inputs if is_opaque or nodes.is_written(one)])


def _can_move(root: Node, going: set[Node], second: Node | None) -> bool:
    """Whether all can happen where the root does: nothing between changes an input, or whether gradients are kept."""
    outside = {node: _storages([one for one in node.all_input_nodes if one not in going]) for node in going}
    shared, written, node, waiting = set().union(*outside.values()), set[int](), root, set(going)
    while waiting:
        if node in waiting:
            waiting.remove(node)
            if outside[node] & written or (nodes.read(node).in_place and nodes.storage(node) in shared):
                return False
        elif getattr(node.target, "__name__", "") in _GRADIENT_SWITCHES or second in node.all_input_nodes:
            return False
        else:
            written |= _written_by(node)
        node = node.prev
    return True


def _tensors(held: Collection[Node]) -> list[Any]:
    return [nodes.value(node) for node in held if nodes.is_tensor(node)]


def _is_served(tensor: Any) -> bool:
    *leading, width = nodes.hints(tensor.shape) or [1]
    return 0 < width <= checks.MAX_EXTENT and 0 < torch.Size(leading).numel() <= checks.MAX_EXTENT


def symbolic_numbers(replacement: Replacement) -> list[Any]:
    """Those whose present values a recogniser has taken as constants."""
    numbers: list[Any] = []
    for node in replacement.nodes:
        name, given, _ = nodes.read(node)
        if name not in _SHAPING:
            numbers += map(nodes.value, [given["eps"]] if "eps" in given else node.all_input_nodes)
        if name == "sum" and given["keepdim"] and replacement.kind.endswith("norm"):  # which was divided by the width
            numbers.append(nodes.value(given["input"]).shape[-1])
    return [number for number in numbers if isinstance(number, (torch.SymInt, torch.SymFloat))]


def _would_recompile(replacement: Replacement, first: Node) -> bool:
    """A model's width may become a constant, but no other size."""
    sizes = {symbol for number in symbolic_numbers(replacement) for symbol in free_symbols(number) if symbol.is_integer}
    return bool(sizes - set(free_symbols(nodes.value(first).shape[-1:])))


def _casts_to(replacement: Replacement) -> set[torch.dtype]:
    pairs = [(nodes.value(node), nodes.value(node.args[0])) for node in replacement.nodes if nodes.is_copy(node)]
    return {result.dtype for result, source in pairs if result.dtype is not source.dtype}


def obstacle(root: Node, replacement: Replacement) -> str:
    """Empty if there is none."""
    operands = replacement.step.operands()
    given = _tensors([*operands, root])
    arrays = [tensor for tensor in given + _tensors(replacement.nodes) if tensor.dim() or tensor is given[-1]]
    dtypes = {tensor.dtype for tensor in arrays if tensor.is_floating_point()}
    if torch.float64 in dtypes:
        return fallback.NO_FLOAT64
    if dtypes - checks.DTYPE_NAMES.keys() or not all(map(_is_served, given)):
        return "no kernel takes its sizes or dtypes"
    if any(tensor.device != given[-1].device for tensor in arrays):
        return "its tensors are on several devices"
    if _casts_to(replacement) - {torch.float32, *(tensor.dtype for tensor in given)}:
        return "it rounds a value to another dtype on the way"
    if not (going := _with_dependants(root, replacement, operands)):
        return "something else uses a value inside it"
    if not _can_move(root, going, replacement.second):
        return "something changes in the middle of it"
    return "a constant in it depends on a dynamic size" if _would_recompile(replacement, operands[0]) else ""
