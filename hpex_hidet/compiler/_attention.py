"""Attention, as torch's op or written out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from hpex_hidet import functional
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._heads import Matrices, arranged, fit_our_op, keys_and_values
from hpex_hidet.compiler._products import subscripts
from hpex_hidet.compiler._replacement import Replacement, Step, stand_in, stand_in_under_autocast
from hpex_hidet.compiler._scores import LEAST_FILL, Scores, scores_of
from hpex_hidet.compiler._triangles import triangles


@stand_in
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any], dtype: torch.dtype) -> Tensor:
    return functional.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), mask, **options)


@stand_in_under_autocast
def autocast_mask(mask: Tensor) -> Tensor:
    """Autocast rounds the mask of torch's op too. The lowest float32 becomes -inf, and a row of those gives zeros."""
    is_rounded = mask.is_floating_point() and torch.is_autocast_enabled(mask.device.type)
    return mask.to(torch.get_autocast_dtype(mask.device.type)) if is_rounded else mask


def _with_future(hidden: Tensor, q: Tensor, k: Tensor) -> Tensor:
    return hidden | torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).triu(1)


@stand_in
def attention_over_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, options: Any, dtype: torch.dtype) -> Tensor:
    """The softmax of a row that is all -inf is NaN, where our op alone would give zeros."""
    hidden = _with_future(bias == -math.inf, q, k) if options["is_causal"] else bias == -math.inf
    return attention(q, k, v, torch.where(hidden.all(-1, keepdim=True), math.nan, bias), options, dtype)


@stand_in
def attention_over_fill(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, options: Any, dtype: torch.dtype) -> Tensor:
    """A row that is all one finite fill takes the mean of the values, as a query of zeros does that sees them all."""
    hidden = _with_future(hidden, q, k) if options["is_causal"] else hidden
    is_blind = hidden.all(-1, keepdim=True)
    return attention(q.masked_fill(is_blind, 0), k, v, is_blind | ~hidden, {**options, "is_causal": False}, dtype)


@stand_in
def regrouped(x: Tensor, leading: Sequence[int]) -> Tensor:
    return x.reshape(*leading, *x.shape[-2:])


@stand_in
def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x.to(dtype)


def _is_causal(mask: Node, q: Matrices, k: Matrices, coefficient: float = 1, least: float = LEAST_FILL) -> bool:
    """For a mask that is True where a query may look, or one that is added with this coefficient."""
    if not (found := triangles(mask, q.shape[-2], k.shape[-2])):
        return False
    return found.seen == 0 and found.unseen * coefficient <= least if nodes.is_float(mask) else found == (True, False)


def _called(root: Node) -> Iterator[Replacement]:
    given = nodes.read(root).arguments
    q, k, v = (Matrices.of(given[name]) for name in ("query", "key", "value"))
    mask, causal, dropout_p = given["attn_mask"], given["is_causal"], nodes.number(given["dropout_p"])
    scale = None if given["scale"] is None else nodes.number(given["scale"])
    is_known = dropout_p is not None and (scale is None) == (given["scale"] is None)
    if not (is_known and fit_our_op(q, k, v) and type(causal) is type(given["enable_gqa"]) is bool):
        return
    if mask and _is_causal(mask, q, k):
        mask, causal = None, True
    mask = mask and Step(autocast_mask, mask)
    keys, values, grouped = keys_and_values(q, k, v)
    options = dict(dropout_p=dropout_p, is_causal=causal, scale=scale, enable_gqa=grouped or given["enable_gqa"])
    step = Step(attention, q.step(), keys, values, mask, options, nodes.value(root).dtype)
    yield Replacement("attention", step, [root], draws=bool(dropout_p))


def _weights_and_values(root: Node) -> Iterator[tuple[Node, Matrices, tuple[int, ...]]]:
    """Each with the order of the root's axes among those of `weights @ values`."""
    name, given, _ = nodes.read(root)
    if name == "matmul":
        yield given["input"], Matrices.of(given["other"]), ()
    elif letters := subscripts(root):
        *operands, result = letters
        pairs = [*zip((given["left"], given["right"]), operands, strict=True)]
        for (weights, own), (values, others) in pairs, pairs[::-1]:
            channel = "".join(set(result) - set(own))
            if len(own) < 2 or len(channel) != 1 or sorted(result) != sorted(own[:-1] + channel):
                continue
            if v := Matrices.by_letters(values, others, own[:-2] + own[-1] + channel):
                yield weights, v, tuple((own[:-1] + channel).index(letter) for letter in result)


def _queries_and_keys(product: Node) -> tuple[Matrices, Matrices] | None:
    name, given, _ = nodes.read(product)
    if name != "einsum":
        left, right = (given["input"], given["other"]) if name == "matmul" else (given["left"], given["right"])
        return Matrices.of(left), Matrices.of(right, transposed=True)
    if not (letters := subscripts(product)):
        return None
    *operands, result = letters
    channel = "".join(set("".join(operands)) - set(result))
    pairs = [*zip((given["left"], given["right"]), operands, strict=True)]
    for queries, keys in pairs, pairs[::-1]:
        if len(result) >= 2 and len(channel) == 1:
            q = Matrices.by_letters(*queries, result[:-1] + channel)
            k = Matrices.by_letters(*keys, result[:-2] + result[-1] + channel)
            if q and k:
                return q, k
    return None


def _unscaled(x: Matrices, passed: list[Node]) -> tuple[Matrices, float]:
    """Takes over a constant factor that nothing else needs."""
    name, given, in_place = nodes.read(x.node)
    if name in ("mul", "div") and len(x.node.users) == 1 and not in_place:
        pair = given["input"], given["other"]
        for source, factor in [pair, pair[::-1]] if name == "mul" else [pair]:
            if nodes.is_float(source) and 0 < (scale := nodes.number(factor) or 0) < math.inf:
                passed.append(x.node)
                return x._replace(node=source), scale if name == "mul" else 1 / scale
    return x, 1.0


def _masking(found: Scores, q: Matrices, k: Matrices) -> tuple[Any, Any, bool] | None:
    """The stand-in, its mask, and whether it is causal besides. None if no stand-in would give every row's result."""
    fills = [
        fill for fill in found.fills if triangles(fill.mask, q.shape[-2], k.shape[-2]) != (not fill.hides, fill.hides)
    ]
    if not fills and all(_is_causal(term, q, k, coefficient) for term, coefficient in found.biases):
        return attention, None, bool(found.fills or found.biases)
    # A row may now be hidden whole, and then it matters how each key was hidden.
    biases = [bias for bias in found.biases if not _is_causal(bias[0], q, k, bias[1], -math.inf)]
    causal = len(fills) < len(found.fills) or len(biases) < len(found.biases)
    hidden = bias = None
    for mask, hides, _ in fills:
        own = mask if hides else Step(torch.logical_not, mask)
        hidden = Step(torch.logical_or, hidden, own) if hidden else own
    for term, coefficient in biases:
        own = term if coefficient == 1 else Step(torch.mul, term, coefficient)
        bias = Step(torch.add, bias, own) if bias else own
    if (scores := {fill.score for fill in found.fills}) <= {-math.inf}:
        return attention_over_bias, Step(torch.where, hidden, -math.inf, bias or 0.0) if hidden else bias, causal
    return (attention_over_fill, hidden, causal) if len(scores) == 1 and not found.biases else None


def _spelled(frame: torch.Size) -> list[int] | None:
    """As `reshape` takes it, if at most one size is dynamic."""
    sizes = [-1 if (known := nodes.static(size)) is None else known for size in frame]
    return sizes if sizes.count(-1) <= 1 else None


def _frames(found: Scores, weights: Node, *operands: Matrices) -> tuple[list[int], list[int]] | None:
    """The leading axes that the masks are made for, and those of the result. None unless q, k and v can take them."""
    first, last = (nodes.value(node).shape[:-2] for node in (found.product, weights))
    is_whole = all(
        nodes.hints(one.shape[:-2]) == nodes.hints(own) for one, own in zip(operands, (first, first, last), strict=True)
    )
    frame, *others = found.frames or [last]
    inner, outer = _spelled(frame), _spelled(last)
    if not is_whole or any(other != frame for other in others) or inner is None or outer is None:
        return None
    return inner, outer


def _working_dtype(root: Node, product: Node, q: Matrices, k: Matrices) -> torch.dtype:
    """The result's, unless that would round queries or keys that the model multiplies as they are."""
    dtypes = {nodes.value(node).dtype for node in (root, nodes.unwidened(q.node), nodes.unwidened(k.node))}
    return torch.float32 if len(dtypes) > 1 and nodes.value(product).dtype is torch.float32 else nodes.value(root).dtype


def _one_op(root: Node, weights: Node, v: Matrices, found: Scores) -> Replacement | None:
    if not (pair := _queries_and_keys(found.product)) or not fit_our_op(*pair, v):
        return None
    passed = [*found.nodes, root]
    (q, q_scale), (k, k_scale) = (_unscaled(one, passed) for one in pair)
    frames = _frames(found, weights, q, k, v) if found.is_regrouped else None
    if not (masking := _masking(found, q, k)) or (found.is_regrouped and not frames):
        return None
    if frames:
        (queries, keys, values), grouped = (Step(regrouped, one.step(), frames[0]) for one in (q, k, v)), False
    else:
        queries, (keys, values, grouped) = q.step(), keys_and_values(q, k, v)
    for operation, factor in found.factors:
        queries = Step(operation, queries, factor)
    function, mask, causal = masking
    options = dict(dropout_p=found.dropout_p, is_causal=causal, enable_gqa=grouped, softcap=found.softcap)
    options["scale"] = found.scale * q_scale * k_scale
    step = Step(function, queries, keys, values, mask, options, dtype := _working_dtype(root, found.product, q, k))
    step = step if dtype is nodes.value(root).dtype else Step(narrowed, step, nodes.value(root).dtype)
    step = Step(regrouped, step, frames[1]) if frames else step
    return Replacement("written-out attention", step, passed, draws=bool(found.dropout_p))


def _written_out(root: Node) -> Iterator[Replacement]:
    for weights, v, order in _weights_and_values(root):
        for one in filter(None, (_one_op(root, weights, v, found) for found in scores_of(weights))):
            yield one if list(order) == sorted(order) else one._replace(step=Step(arranged, one.step, order))


def attentions(root: Node) -> Iterator[Replacement]:
    if (name := nodes.read(root).name) == "scaled_dot_product_attention":
        yield from _called(root)
    elif name in ("matmul", "einsum"):
        yield from _written_out(root)
