"""Linear layers, and the einsums that are matrix products."""

import string
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from hpex_hidet._ops.linear import linear_op
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._replacement import Replacement, Step, stand_in


@stand_in
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    return linear_op(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def subscripts(node: Node) -> list[str] | None:
    """Of an einsum's two operands and its result, with a letter for every axis and none twice."""
    given = nodes.read(node).arguments
    if not isinstance(given["equation"], str) or "->" not in (equation := given["equation"].replace(" ", "")):
        return None
    spare, found = "".join(letter for letter in string.ascii_letters if letter not in equation), []
    tensors = given["left"], given["right"], node
    for letters, tensor in zip(equation.replace("->", ",").split(","), tensors, strict=True):
        hidden = nodes.value(tensor).dim() - len(letters.replace("...", ""))
        found.append(letters.replace("...", spare[len(spare) - hidden :]))
    return found if all(len(set(letters)) == len(letters) for letters in found) else None


class Layer(NamedTuple):
    x: Node
    weight: Any
    """`[outputs, inputs]`"""
    bias: Node | None
    nodes: list[Node]


def _is_matrix(node: Any) -> bool:
    return nodes.is_float(node) and nodes.value(node).dim() == 2


def _is_bias_of(bias: Any, node: Node) -> bool:
    shape = nodes.value(node).shape[-1:]
    return nodes.is_float(bias) and nodes.hints(nodes.value(bias).shape) == nodes.hints(shape)


def _of_einsum(node: Node, left: Node, right: Node) -> Layer | None:
    if not (letters := subscripts(node)):
        return None
    *operands, result = letters
    for (x, weight), (rows, matrix) in zip([(left, right), (right, left)], [operands, operands[::-1]], strict=True):
        if not (rows and result and rows[:-1] == result[:-1] and rows[-1] != result[-1]):
            continue
        if sorted(matrix) == sorted(rows[-1] + result[-1]):
            depths = nodes.value(x).shape[-1], nodes.value(weight).shape[matrix.index(rows[-1])]
            if depths[0] == depths[1]:  # an einsum may broadcast it
                return Layer(x, weight if matrix[0] == result[-1] else Step(torch.t, weight), None, [node])
    return None


def _of_product(node: Node) -> Layer | None:
    name, given, _ = nodes.read(node)
    if name == "linear" and _is_matrix(given["weight"]) and (not given["bias"] or _is_bias_of(given["bias"], node)):
        return Layer(given["input"], given["weight"], given["bias"], [node])
    if name == "matmul" and _is_matrix(given["other"]):
        return Layer(given["input"], Step(torch.t, given["other"]), None, [node])
    if name == "addmm" and given["alpha"] == given["beta"] == 1 and _is_bias_of(given["input"], node):
        return Layer(given["left"], Step(torch.t, given["right"]), given["input"], [node])
    return _of_einsum(node, given["left"], given["right"]) if name == "einsum" else None


def layer_of(node: Node) -> Layer | None:
    if (call := nodes.read(node)).name != "add":
        return _of_product(node)
    terms = call.input, call.arguments["other"]
    for product, bias in terms, terms[::-1]:
        is_bare = (layer := _of_product(product)) and layer.bias is None and _is_bias_of(bias, product)
        if layer and is_bare and nodes.value(product).dtype is nodes.value(node).dtype:
            return layer._replace(bias=bias, nodes=[product, node])
    return None


def linear_layers(root: Node) -> Iterator[Replacement]:
    if layer := layer_of(root):
        yield Replacement(
            "linear", Step(linear, layer.x, layer.weight, layer.bias, nodes.value(root).dtype), layer.nodes
        )
