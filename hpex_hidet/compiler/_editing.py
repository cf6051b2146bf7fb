"""The changes that are made to a graph: tidying it, putting a replacement in, and giving results their old strides."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._replacement import STAND_INS, Replacement, Step, stand_in
from hpex_hidet.compiler._safety import is_pure, symbolic_numbers


def _erase(node: Node) -> None:
    """With whatever only it needed."""
    waiting = [node]
    while waiting:
        if not (node := waiting.pop())._erased:
            inputs = node.all_input_nodes
            node.graph.erase_node(node)
            waiting += filter(_is_needless, inputs)


def _is_needless(node: Node) -> bool:
    return not node.users and is_pure(node)


def _borrows_a_dtype(node: Node) -> bool:
    is_like = nodes.read(node).name == "cast" and len(node.args) == 2 and all(map(nodes.is_tensor, node.args))
    return is_like and not node.kwargs and nodes.value(node).device == nodes.value(node.args[0]).device


def tidy(graph: Graph) -> None:
    """Removes uses of tensors that do not read them, and makes whatever follows a change in place depend on it."""
    sizes: dict[Any, Node] = {}
    for node in graph.nodes:
        call, held = nodes.read(node), nodes.value(node)
        if isinstance(held, torch.SymInt):
            if (first := sizes.setdefault(held.node.expr, node)) is not node and node.op != "placeholder":
                node.replace_all_uses_with(first)
        elif call.in_place and nodes.is_tensor(call.input):
            call.input.replace_all_uses_with(node, lambda user, write=node: user > write)
        elif _borrows_a_dtype(node):
            node.target, node.args = "to", (call.input, held.dtype)
    for node in [*filter(_is_needless, graph.nodes)]:
        _erase(node)


@stand_in
def copied(x: Tensor) -> Tensor:
    """Autograd refuses a saved tensor that has changed. Inductor drops the copy."""
    return x.clone()


def _add(root: Node, function: Any, *arguments: Any) -> Node:
    with root.graph.inserting_before(root):
        node = root.graph.call_function(function, arguments)
    node.meta = {key: one for key, one in root.meta.items() if key != "example_value"}
    return node


def _emit(root: Node, step: Step, made: dict[Step, Node]) -> Node:
    def operand(node: Node) -> Node:
        is_at_risk = nodes.is_tensor(node) and nodes.is_written(node) and nodes.value(root).requires_grad
        return _add(root, copied, node) if is_at_risk else node

    if step not in made:
        arguments = (
            _emit(root, one, made) if isinstance(one, Step) else torch.fx.map_arg(one, operand)
            for one in step.arguments
        )
        made[step] = _add(root, step.function, *arguments)
    return made[step]


def put_in(root: Node, replacement: Replacement) -> list[Node]:
    """Gives the nodes that take the place of old ones."""
    for number in symbolic_numbers(replacement):
        (int if isinstance(number, torch.SymInt) else float)(number)  # which adds a guard
    result = _emit(root, replacement.step, {})
    new = {root: result}
    if replacement.second:
        new = {old: _add(root, operator.getitem, result, place) for place, old in enumerate((root, replacement.second))}
    for old, node in new.items():
        if nodes.is_written(old) and nodes.value(old).requires_grad:
            node = new[old] = _add(root, copied, node)
        node.meta = dict(old.meta)
        old.replace_all_uses_with(node)
    for node in sorted(set(replacement.nodes), reverse=True):
        _erase(node)
    return list(new.values())


@stand_in
def laid_out(x: Tensor, order: list[int]) -> Tensor:
    """Dense, with its axes in this order in memory."""
    if (ordered := x.permute(order)).is_contiguous():
        return x
    return ordered.contiguous().permute([order.index(axis) for axis in range(x.dim())])


def keep_layout(node: Node) -> None:
    """Dynamo traced the model with the old strides, which a `view` relies on. They come back where they can be seen.

    So attention's result goes through its transpose and its reshape without a copy.
    """
    if (held := nodes.value(node)).dim() < 2:
        return
    watchers = []
    for user in list(node.users):
        call = nodes.read(user)
        is_movable = call.name and nodes.is_tensor(user) and not (nodes.is_written(user) or nodes.is_written(node))
        if user.target in STAND_INS - {laid_out, copied} or call.name in ("linear", "matmul"):
            continue
        if is_movable and call.name == "contiguous":
            continue
        if (
            is_movable
            and call.input is node
            and (nodes.permutation(user) or call.name in ("reshape", "flatten", "cast"))
        ):
            keep_layout(user)
        else:
            watchers.append(user)
    if watchers:
        order = sorted(range(held.dim()), key=lambda axis: -nodes.hint(held.stride(axis)))
        restored = _add(node.next, laid_out, node, order)
        restored.meta = dict(node.meta)
        node.replace_all_uses_with(restored, lambda user: user in watchers)
