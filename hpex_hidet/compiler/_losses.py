"""Cross entropy, with the linear layer before it if nothing else reads the logits."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import KeywordArg
from torch.fx import Node

from hpex_hidet._ops.cross_entropy import head, rows
from hpex_hidet._ops.cross_entropy.arguments import Settings
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._patterns import AnyOf, Op, Operand, Product, Reshaped, match
from hpex_hidet.compiler._products import layer_of
from hpex_hidet.compiler._replacement import Replacement, Step, stand_in

_NO_LABEL = -(2**62)
"""To ignore where the model ignores none. `gather` refuses -100, and so must we."""


@stand_in
def cross_entropy(logits: Tensor, target: Tensor, weight: Any, settings: Any, dtype: torch.dtype) -> Tensor:
    """The classes are on the last axis. Labels may have any shape, which the rows' losses then have."""
    weight = None if weight is None else weight.float()
    if target.is_floating_point():
        return rows.forward_op(logits, target, weight, *settings, dtype)[0]
    loss = rows.forward_op(logits, target.long().reshape(logits.shape[:-1]), weight, *settings, dtype)[0]
    return loss.view(target.shape) if settings[1] == "none" else loss


@stand_in
def linear_cross_entropy(
    x: Tensor, matrix: Tensor, bias: Any, target: Tensor, weight: Any, settings: Any, dtypes: Any
) -> Tensor:
    """`dtypes` are those of the product and of the loss."""
    layer, weight = (x.reshape(-1, x.shape[-1]), matrix, bias), None if weight is None else weight.float()
    loss = head.loss_op(*layer, target.long().flatten(), weight, *settings, dtypes[0], None, True)
    return (loss.view(target.shape) if loss.dim() else loss).to(dtypes[1])


class _Loss(NamedTuple):
    logits: Node
    classes: int
    """Their axis. Along the others they are in the order of the labels."""
    target: Any
    weight: Node | None
    settings: Settings
    nodes: list[Node]


def _before_moves(node: Node, classes: int, passed: list[Node]) -> tuple[Node, int]:
    """Goes back over copies, and over moves of axes that keep the rows in their order. They join `passed`."""
    while True:
        node = nodes.uncast(node, passed)
        source, shape = nodes.read(node).input, nodes.value(node).shape
        if order := nodes.permutation(node):
            if (others := [axis for axis in order if axis != order[classes]]) != sorted(others):
                return node, classes
            classes = order[classes]
        elif nodes.is_reshape(node) and classes == len(shape) - 1 and nodes.value(source).shape[-1:] == shape[-1:]:
            classes = nodes.value(source).dim() - 1
        else:
            return node, classes
        passed.append(node)
        node = source


def _called(root: Node) -> _Loss | None:
    name, given, _ = nodes.read(root)
    logits, passed, smoothing = given["input"], [root], nodes.number(given["label_smoothing"])
    classes = min(nodes.value(logits).dim() - 1, 1)
    if name == "nll_loss":
        logs, classes = _before_moves(logits, classes, passed)
        if (call := nodes.read(logs)).name != "log_softmax" or not nodes.is_axis(call.arguments["dim"], logs, classes):
            return None
        logits, passed = call.input, [*passed, logs]
    is_plain = given["size_average"] is given["reduce"] is None and type(given["ignore_index"]) is int
    has_constant_weight = given["weight"] is None or not nodes.value(given["weight"]).requires_grad
    if not (is_plain and has_constant_weight and given["reduction"] in ("none", "mean", "sum")) or smoothing is None:
        return None
    settings = Settings(given["ignore_index"], given["reduction"], smoothing, 1.0, None)
    return _Loss(logits, classes, given["target"], given["weight"], settings, passed)


def _is_over_classes(node: Node) -> bool:
    return nodes.is_axis((call := nodes.read(node)).arguments["dim"], call.input)


def _picks_one_a_row(node: Node) -> bool:
    source = nodes.value(nodes.read(node).input)
    return _is_over_classes(node) and nodes.value(node).shape == (*source.shape[:-1], 1)


def _is_total(node: Node) -> bool:
    return nodes.read(node).arguments["dim"] is None and nodes.value(node).dim() == 0


def _is_by_row(node: Node) -> bool:
    """Whether a difference has one element for each row, where unlike shapes would have broadcast."""
    call = nodes.read(node)
    terms = call.input, call.arguments["other"]
    return all(map(nodes.is_tensor, terms)) and nodes.value(terms[0]).shape == nodes.value(terms[1]).shape


LOGITS, TARGET = Operand("logits"), Operand("target", nodes.is_tensor)
_INNER, _OUTER = KeywordArg("inner"), KeywordArg("outer")
_LOG_OF_LABEL = Op("gather", _picks_one_a_row, input=Op("log_softmax", _is_over_classes, input=LOGITS), index=TARGET)
_LOG_SUM = Reshaped(Op("logsumexp", _is_over_classes, input=LOGITS))
_DIFFERENCE = Op(
    "sub", _is_by_row, input=_LOG_SUM, other=Reshaped(Op("gather", _picks_one_a_row, input=LOGITS, index=TARGET))
)
_ROWS = Reshaped(Product(Reshaped(AnyOf(_LOG_OF_LABEL, _DIFFERENCE)), coefficient=_INNER))
_REDUCED = Product(Op("mean sum", _is_total, input=_ROWS), coefficient=_OUTER)


def _written_out(root: Node) -> _Loss | None:
    if not (found := match(_REDUCED, root) or match(_ROWS, root)):
        return None
    names = {nodes.read(node).name for node in found.nodes}
    if found.kwargs["inner"] * found.kwargs.get("outer", 1) != (1 if "logsumexp" in names else -1):
        return None
    reduction: Any = "mean" if "mean" in names else "sum" if "sum" in names else "none"
    logits, target, shape = found.kwargs["logits"], found.kwargs["target"], nodes.value(root).shape
    if reduction == "none" and len(shape) != nodes.value(target).dim():
        if shape != nodes.value(target).shape[:-1]:
            return None
        target = Step(torch.squeeze, target, -1)
    elif reduction == "none" and shape != nodes.value(target).shape:
        return None
    settings = Settings(_NO_LABEL, reduction, 0.0, 1.0, None)
    return _Loss(logits, nodes.value(logits).dim() - 1, target, None, settings, found.nodes)


def _slices_rows(node: Node) -> bool:
    """As `logits[:, :-1]` does."""
    if (call := nodes.read(node)).name != "getitem" or not nodes.is_tensor(call.input):
        return False
    (index,) = call.arguments["rest"]
    parts = index if isinstance(index, tuple) else (index,)
    spares_classes = parts[-1] == slice(None) or (Ellipsis not in parts and len(parts) < nodes.value(node).dim())
    return spares_classes and all(part is Ellipsis or isinstance(part, slice) for part in parts)


def _with_layer(loss: _Loss, dtype: torch.dtype) -> Iterator[Replacement]:
    logits, classes = _before_moves(loss.logits, loss.classes, passed := [*loss.nodes])
    if classes != nodes.value(logits).dim() - 1 or nodes.is_float(loss.target):
        return
    index = None
    if _slices_rows(logits):
        passed.append(logits)
        logits, index = nodes.uncast(logits.args[0], passed), logits.args[1]
    if layer := layer_of(logits):
        x = layer.x if index is None else Step(operator.getitem, layer.x, index)
        goal = loss.target, loss.weight, tuple(loss.settings), (nodes.value(logits).dtype, dtype)
        step = Step(linear_cross_entropy, x, layer.weight, layer.bias, *goal)
        yield Replacement("linear_cross_entropy", step, [*passed, *layer.nodes])


def _alone(loss: _Loss, dtype: torch.dtype) -> Iterator[Replacement]:
    held = nodes.value(logits := nodes.unwidened(loss.logits))
    is_last = loss.classes == held.dim() - 1
    # Torch is faster where a row's classes lie apart, as in a segmentation map.
    if nodes.hint(held.stride(loss.classes)) == 1 and (is_last or not nodes.is_float(loss.target)):
        logits = logits if is_last else Step(torch.movedim, logits, loss.classes, -1)
        step = Step(cross_entropy, logits, loss.target, loss.weight, tuple(loss.settings), dtype)
        yield Replacement("cross_entropy", step, loss.nodes)


def losses(root: Node) -> Iterator[Replacement]:
    if nodes.read(root).name in ("cross_entropy", "nll_loss"):
        loss = _called(root)
    else:
        loss = _written_out(root) if nodes.names_before(root) & {"mean", "sum", "gather", "squeeze"} else None
    if loss:
        yield from _with_layer(loss, nodes.value(root).dtype)
        yield from _alone(loss, nodes.value(root).dtype)
