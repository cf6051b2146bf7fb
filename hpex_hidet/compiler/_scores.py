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


def _is_per_plane(node: Any) -> bool:
    return nodes.is_float(node) and set(nodes.hints(nodes.value(node).shape[-2:])) <= {1}


def _steps_back(node: Node, found: Scores) -> Iterator[tuple[Any, Scores]]:
    """Each way to see the node as one step from earlier scores. `found` has the later steps."""
    name, given, _ = nodes.read(node)
    passed, scale = replace(found, nodes=(*found.nodes, node)), found.scale
    takes_masks = found.softcap is None and not found.factors
    if nodes.is_copy(node):
        yield given["input"], passed
    if name == "sub" and takes_masks and not found.fills and (lowered := match(_LOWERED, node)):  # softmax ignores it
        yield lowered.kwargs["scores"], replace(found, nodes=(*found.nodes, *lowered.nodes))
    if name == "mul" and takes_masks and (capped := match(_SOFT_CAP, node)):
        cap, shrink = capped.kwargs["cap"] * scale, capped.kwargs["shrink"]
        if cap > 0:
            yield (
                capped.kwargs["scores"],
                replace(found, nodes=(*found.nodes, *capped.nodes), softcap=cap, scale=cap * shrink),
            )
    if name in ("mul", "div", "add", "sub"):
        pair = given["input"], given["other"]
        for scores, other in [pair, pair[::-1]] if name in ("mul", "add") else [pair]:
            if name in ("add", "sub"):
                if takes_masks and nodes.is_float(other):
                    yield scores, replace(passed, biases=(*found.biases, (other, scale if name == "add" else -scale)))
            elif (factor := nodes.number(other)) is not None:
                if 0 < factor < math.inf:
                    yield scores, replace(passed, scale=scale * factor if name == "mul" else scale / factor)
            elif _is_per_plane(other):
                yield scores, replace(passed, factors=(*found.factors, (getattr(torch, name), other)))
    ways = []
    if name == "masked_fill":
        ways = [(given["input"], given["mask"], True, given["value"])]
    elif name == "where":
        ways = [
            (given["input"], given["condition"], False, given["other"]),
            (given["other"], given["condition"], True, given["input"]),
        ]
    for scores, mask, hides, fill in ways:
        if takes_masks and (score := _fill_of(fill)) is not None and score * scale <= LEAST_FILL:
            yield scores, replace(passed, fills=(*found.fills, Fill(mask, hides, score * scale)))


def _fill_of(node: Any) -> float | None:
    return uniform(node) if (number := nodes.number(node)) is None else number


def _follow(node: Any, shape: torch.Size, found: Scores) -> Iterator[Scores]:
    # A mask that widened the scores would need more than one result for each query.
    if not nodes.is_float(node) or nodes.hints(nodes.value(node).shape) != nodes.hints(shape):
        return
    name, given, _ = nodes.read(node)
    if name in ("matmul", "einsum"):
        yield replace(found, nodes=(*found.nodes, node), product=node)
    elif name == "baddbmm":
        alpha, beta = (nodes.number(given[key]) for key in ("alpha", "beta"))
        if alpha and beta is not None and not (beta and (found.softcap or found.factors)):
            biases = (*found.biases, (given["input"], found.scale * beta)) if beta else found.biases
            yield replace(found, nodes=(*found.nodes, node), product=node, biases=biases, scale=found.scale * alpha)
    else:
        for earlier, further in _steps_back(node, found):
            yield from _follow(earlier, shape, further)


def scores_of(weights: Node) -> Iterator[Scores]:
    passed: list[Node] = []
    call, dropout_p = nodes.read(weights := nodes.uncast(weights, passed)), 0.0
    if call.name == "dropout":
        if (dropout_p := nodes.number(call.arguments["p"])) is None or call.arguments["training"] is not True:  # type: ignore[assignment]
            return
        passed.append(weights)
        weights = call.input
    if nodes.read(nodes.uncast(weights, [])).name in ("softmax", "div", "mul") and (found := match(_SOFTMAX, weights)):
        last = Scores(nodes=(*passed, *found.nodes), dropout_p=dropout_p)
        yield from _follow(found.kwargs["scores"], nodes.value(weights).shape, last)
