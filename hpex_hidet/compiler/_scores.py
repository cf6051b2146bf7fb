"""Follows written-out attention back from its weights to the queries and keys."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch._inductor.pattern_matcher import KeywordArg
from torch.fx import Node

from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._patterns import AnyOf, Op, Operand, Product, Sum, is_over_rows, match
from hpex_hidet.compiler._triangles import uniform

LEAST_FILL = -9984.0
"""A score this low counts as hidden. It is -10,000 in bfloat16."""

_MOST_MASKS = 4

SCORES, _CAP, _SHRINK = Operand("scores"), KeywordArg("cap"), KeywordArg("shrink")
_SOFT_CAP = Product(Op("tanh", input=Product(SCORES, coefficient=_SHRINK)), coefficient=_CAP)
_MAX = Op("max", is_over_rows, input=SCORES)
_TOP = AnyOf(Op("amax", is_over_rows, input=SCORES), Op("getitem", input=_MAX, rest=(0,)))
_LOWERED = Sum(Product(AnyOf(_TOP, Op("detach", input=_TOP)), coefficient=-1), SCORES)
_EXPONENTIALS = Op("exp", input=SCORES)
_SOFTMAX = AnyOf(
    Op("softmax", lambda node: nodes.is_axis(nodes.read(node).arguments["dim"], node), input=SCORES),
    Product((Op("sum", is_over_rows, input=_EXPONENTIALS), -1), _EXPONENTIALS),
)


class Fill(NamedTuple):
    mask: Node
    hides: bool
    """The mask's value where a key is hidden."""
    score: float
    """What such a key gets."""


@dataclass(frozen=True)
class Scores:
    """The weights are `dropout(softmax(fill(cap(product * scale * factors) + biases)))`."""

    nodes: tuple[Node, ...] = ()
    dropout_p: float = 0.0
    fills: tuple[Fill, ...] = ()
    biases: tuple[tuple[Node, float], ...] = ()
    """Each with its coefficient."""
    softcap: float | None = None
    scale: float = 1.0
    factors: tuple[tuple[Any, Node], ...] = ()
    """Tensors that multiply or divide whole planes of scores, such as a learned temperature, with which they do."""
    product: Any = None
    frames: tuple[torch.Size, ...] = ()
    """The leading axes that the scores had at each mask or factor."""
    is_regrouped: bool = False
    """Whether the leading axes are merged or split on the way, as they are around a `bmm`."""

    @property
    def takes_masks(self) -> bool:
        """Whether an earlier mask would still be one after the steps that are known."""
        return self.softcap is None and not self.factors

    def past(self, *passed: Node, **changes: Any) -> "Scores":
        return replace(self, nodes=(*self.nodes, *passed), **changes)

    def framed(self, node: Node, **changes: Any) -> "Scores":
        return self.past(node, frames=(*self.frames, nodes.value(node).shape[:-2]), **changes)


def _is_per_plane(node: Any) -> bool:
    return nodes.is_float(node) and set(nodes.hints(nodes.value(node).shape[-2:])) <= {1}


def _arithmetic(node: Node, found: Scores) -> Iterator[tuple[Any, Scores]]:
    name, given, _ = nodes.read(node)
    pair = given["input"], given["other"]
    for scores, other in [pair, pair[::-1]] if name in ("mul", "add") else [pair]:
        if name in ("add", "sub"):
            if found.takes_masks and nodes.is_float(other):
                bias = other, found.scale if name == "add" else -found.scale
                yield scores, found.framed(node, biases=(*found.biases, bias))
        elif (factor := nodes.number(other)) is not None:
            if 0 < factor < math.inf:
                yield scores, found.past(node, scale=found.scale * (factor if name == "mul" else 1 / factor))
        elif _is_per_plane(other):
            yield scores, found.framed(node, factors=(*found.factors, (getattr(torch, name), other)))


def _filling(node: Node, found: Scores) -> Iterator[tuple[Any, Scores]]:
    name, given, _ = nodes.read(node)
    if name == "masked_fill":
        ways = [(given["input"], given["mask"], True, given["value"])]
    else:
        ways = [(given["input"], given["condition"], False, given["other"])]
        ways += [(given["other"], given["condition"], True, given["input"])]
    for scores, mask, hides, fill in ways:
        if (score := _fill_of(fill)) is not None and score * found.scale <= LEAST_FILL:
            yield scores, found.framed(node, fills=(*found.fills, Fill(mask, hides, score * found.scale)))


def _steps_back(node: Node, found: Scores) -> Iterator[tuple[Any, Scores]]:
    """Each way to see the node as one step from earlier scores. `found` has the later steps."""
    name = nodes.read(node).name
    if name == "sub" and found.takes_masks and not found.fills and (lowered := match(_LOWERED, node)):
        yield lowered.kwargs["scores"], found.past(*lowered.nodes)  # a softmax is blind to it
    if name == "mul" and found.takes_masks and (capped := match(_SOFT_CAP, node)) and capped.kwargs["cap"] > 0:
        cap = capped.kwargs["cap"] * found.scale
        yield capped.kwargs["scores"], found.past(*capped.nodes, softcap=cap, scale=cap * capped.kwargs["shrink"])
    if name in ("mul", "div", "add", "sub"):
        yield from _arithmetic(node, found)
    elif name in ("masked_fill", "where") and found.takes_masks:
        yield from _filling(node, found)


def _fill_of(node: Any) -> float | None:
    return uniform(node) if (number := nodes.number(node)) is None else number


def _before_copies(node: Node, found: Scores) -> tuple[Node, Scores]:
    """And before reshapes that keep each plane of scores whole."""
    while nodes.is_copy(node) or nodes.is_reshape(node):
        source = nodes.read(node).input
        shape, earlier = (nodes.value(one).shape for one in (node, source))
        if nodes.hints(shape[-2:]) != nodes.hints(earlier[-2:]) or shape[-2:] != earlier[-2:]:
            break
        is_regrouped = found.is_regrouped or not nodes.are_same(shape, earlier)
        node, found = source, found.past(node, is_regrouped=is_regrouped)
    return node, found


def _follow(node: Node, found: Scores) -> Iterator[Scores]:
    node, found = _before_copies(node, found)
    name, given, _ = nodes.read(node)
    if name in ("matmul", "einsum"):
        yield found.past(node, product=node)
    elif name == "baddbmm":
        alpha, beta = (nodes.number(given[key]) for key in ("alpha", "beta"))
        if alpha and beta == 0:
            yield found.past(node, product=node, scale=found.scale * alpha)
        elif alpha and beta and found.takes_masks:
            biases = *found.biases, (given["input"], found.scale * beta)
            yield found.framed(node, product=node, scale=found.scale * alpha, biases=biases)
    elif len(found.frames) <= _MOST_MASKS:
        shape = nodes.hints(nodes.value(node).shape)
        for earlier, further in _steps_back(node, found):
            # A mask that widened the scores would need more than one result for each query.
            if nodes.is_float(earlier) and nodes.hints(nodes.value(earlier).shape) == shape:
                yield from _follow(earlier, further)


def scores_of(weights: Node) -> Iterator[Scores]:
    weights, found = _before_copies(weights, Scores())
    if (call := nodes.read(weights)).name == "dropout":
        if (dropout_p := nodes.number(call.arguments["p"])) is None or call.arguments["training"] is not True:
            return
        weights, found = _before_copies(call.input, found.past(weights, dropout_p=dropout_p))
    if nodes.read(weights).name in ("softmax", "div", "mul") and (softmax := match(_SOFTMAX, weights)):
        yield from _follow(softmax.kwargs["scores"], found.past(*softmax.nodes))
