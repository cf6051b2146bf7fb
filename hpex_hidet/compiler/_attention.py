"""Attention, as torch's op or written out."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from _hpex_kernels.attention.problem import MAX_HEAD
from hpex_hidet import functional
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._products import subscripts
from hpex_hidet.compiler._replacement import Replacement, Step, stand_in
from hpex_hidet.compiler._scores import LEAST_FILL, Scores, scores_of
from hpex_hidet.compiler._triangles import triangles


@stand_in
def attention(q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any], dtype: torch.dtype) -> Tensor:
    return functional.scaled_dot_product_attention(q.to(dtype), k.to(dtype), v.to(dtype), mask, **options)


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
def arranged(x: Tensor, order: Sequence[int | None]) -> Tensor:
    """A permutation, in which None is a new axis."""
    return x.permute([axis for axis in order if axis is not None])[
        tuple(None if axis is None else slice(None) for axis in order)
    ]


@stand_in
def regrouped(x: Tensor, leading: Sequence[int]) -> Tensor:
    return x.reshape(*leading, *x.shape[-2:])


class _Matrices(NamedTuple):
    """A node's tensor, seen as `[..., tokens, channels]`."""

    node: Node
    order: tuple[int | None, ...]

    @classmethod
    def of(cls, node: Node, transposed: bool = False) -> "_Matrices":
        order = tuple(range(nodes.value(node).dim()))
        return cls(node, (*order[:-2], *order[:-3:-1]) if transposed else order)

    @classmethod
    def by_letters(cls, node: Node, letters: str, wanted: str) -> "_Matrices | None":
        if not set(wanted[-2:]) <= set(letters) <= set(wanted):
            return None
        return cls(node, tuple(letters.index(letter) if letter in letters else None for letter in wanted))

    @property
    def shape(self) -> list[Any]:
        return [1 if axis is None else nodes.value(self.node).shape[axis] for axis in self.order]

    def step(self, source: Any = None) -> Any:
        source = source or nodes.unwidened(self.node)
        return source if self.order == tuple(range(len(self.order))) else Step(arranged, source, self.order)

    def unrepeated(self) -> tuple[Any, int] | None:
        """If each head is repeated for a group of queries, the step that gives it once, and the number of heads."""
        node, order = self
        while len(order) == 4 and (heads := order[1]) is not None and nodes.is_tensor(source := nodes.read(node).input):
            call, moved = nodes.read(node), nodes.permutation(node)
            if not nodes.may_bypass(node, source):
                break
            if call.name == "repeat_interleave":
                if nodes.is_tensor(call.arguments["repeats"]) or not nodes.is_axis(call.arguments["dim"], node, heads):
                    break
                return _Matrices(source, order).step(), nodes.value(source).shape[heads]
            if nodes.is_reshape(node) and (single := _before_expansion(node, source, heads)):
                return _Matrices(node, order).step(Step(torch.squeeze, single, heads + 1)), nodes.value(single).shape[
                    heads
                ]
            if moved:
                order = tuple(None if axis is None else moved[axis] for axis in order)
            elif not (nodes.is_copy(node) and nodes.value(node).itemsize >= nodes.value(source).itemsize):
                break
            node = source
        return None


def _before_expansion(merged: Node, expanded: Node, heads: int) -> Node | None:
    """If `merged` is `single.expand(..., heads, group, ...)` with those two axes as one."""
    if (call := nodes.read(expanded)).name != "expand" or not nodes.may_bypass(expanded, single := call.input):
        return None
    wide, narrow = list(nodes.value(expanded).shape), list(nodes.value(single).shape)
    if len(wide) != nodes.value(merged).dim() + 1 or narrow != [*wide[: heads + 1], 1, *wide[heads + 2 :]]:
        return None
    is_merged = list(nodes.value(merged).shape) == [*wide[:heads], wide[heads] * wide[heads + 1], *wide[heads + 2 :]]
    return single if is_merged else None


def _keys_and_values(q: _Matrices, k: _Matrices, v: _Matrices) -> tuple[Any, Any, bool]:
    """And whether they have lost repeats of their heads."""
    keys, values = k.unrepeated(), v.unrepeated()
    if keys and values and keys[1] == values[1] and len(q.shape) == 4 and q.shape[1] == k.shape[1] == v.shape[1]:
        return keys[0], values[0], True
    return k.step(), v.step(), False


def _fit(q: _Matrices, k: _Matrices, v: _Matrices) -> bool:
    if not all(len(one.shape) >= 2 and nodes.is_float(one.node) for one in (q, k, v)):
        return False
    is_small = all(nodes.hint(one.shape[-1]) <= MAX_HEAD and one.shape[-1] <= MAX_HEAD for one in (q, v))
    return is_small and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]


def _is_causal(mask: Node, q: _Matrices, k: _Matrices, coefficient: float = 1, least: float = LEAST_FILL) -> bool:
    """For a mask that is True where a query may look, or one that is added with this coefficient."""
    if not (found := triangles(mask, q.shape[-2], k.shape[-2])):
        return False
    return found.seen == 0 and found.unseen * coefficient <= least if nodes.is_float(mask) else found == (True, False)


def _called(root: Node) -> Iterator[Replacement]:
    given = nodes.read(root).arguments
    q, k, v = (_Matrices.of(given[name]) for name in ("query", "key", "value"))
    mask, causal, dropout_p = given["attn_mask"], given["is_causal"], nodes.number(given["dropout_p"])
    scale = None if given["scale"] is None else nodes.number(given["scale"])
    is_known = dropout_p is not None and (scale is None) == (given["scale"] is None)
    if not (is_known and _fit(q, k, v) and type(causal) is type(given["enable_gqa"]) is bool):
        return
    if mask and _is_causal(mask, q, k):
        mask, causal = None, True
    keys, values, grouped = _keys_and_values(q, k, v)
    options = dict(dropout_p=dropout_p, is_causal=causal, scale=scale, enable_gqa=grouped or given["enable_gqa"])
    step = Step(attention, q.step(), keys, values, mask, options, nodes.value(root).dtype)
    yield Replacement("attention", step, [root], draws=bool(dropout_p))


def _weights_and_values(root: Node) -> Iterator[tuple[Node, _Matrices, tuple[int, ...]]]:
    """Each with the order of the root's axes among those of `weights @ values`."""
    name, given, _ = nodes.read(root)
    if name == "matmul":
        yield given["input"], _Matrices.of(given["other"]), ()
    elif letters := subscripts(root):
        *operands, result = letters
        pairs = [*zip((given["left"], given["right"]), operands, strict=True)]
        for (weights, own), (values, others) in pairs, pairs[::-1]:
            channel = "".join(set(result) - set(own))
            if len(own) < 2 or len(channel) != 1 or sorted(result) != sorted(own[:-1] + channel):
                continue
            if v := _Matrices.by_letters(values, others, own[:-2] + own[-1] + channel):
                yield weights, v, tuple((own[:-1] + channel).index(letter) for letter in result)


def _queries_and_keys(product: Node) -> tuple[_Matrices, _Matrices] | None:
    name, given, _ = nodes.read(product)
    if name != "einsum":
        left, right = (given["input"], given["other"]) if name == "matmul" else (given["left"], given["right"])
        return _Matrices.of(left), _Matrices.of(right, transposed=True)
    if not (letters := subscripts(product)):
        return None
    *operands, result = letters
    channel, pairs = (
        "".join(set("".join(operands)) - set(result)),
        [*zip((given["left"], given["right"]), operands, strict=True)],
    )
    for queries, keys in pairs, pairs[::-1]:
        if len(result) >= 2 and len(channel) == 1:
            q = _Matrices.by_letters(*queries, result[:-1] + channel)
            k = _Matrices.by_letters(*keys, result[:-2] + result[-1] + channel)
            if q and k:
                return q, k
    return None


def _unscaled(x: _Matrices, passed: list[Node]) -> tuple[_Matrices, float]:
    """Takes over a constant factor that nothing else needs."""
    name, given, in_place = nodes.read(x.node)
    if name in ("mul", "div") and len(x.node.users) == 1 and not in_place:
        pair = given["input"], given["other"]
        for source, factor in [pair, pair[::-1]] if name == "mul" else [pair]:
            if nodes.is_float(source) and 0 < (scale := nodes.number(factor) or 0) < math.inf:
                passed.append(x.node)
                return x._replace(node=source), scale if name == "mul" else 1 / scale
    return x, 1.0


def _masking(found: Scores, q: _Matrices, k: _Matrices) -> tuple[Any, Any, bool] | None:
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


def _frames(found: Scores, weights: Node, *operands: _Matrices) -> tuple[list[int], list[int]] | None:
    """The leading axes that the masks are made for, and those of the result. None unless q, k and v can take them."""
    first, last = (nodes.value(node).shape[:-2] for node in (found.product, weights))
    is_whole = all(
        nodes.hints(one.shape[:-2]) == nodes.hints(own) for one, own in zip(operands, (first, first, last), strict=True)
    )
    frame, *others = found.frames or [last]
    inner, outer = _spelled(frame), _spelled(last)
    return (
        None
        if not is_whole or any(other != frame for other in others) or inner is None or outer is None
        else (inner, outer)
    )


def _one_op(root: Node, weights: Node, v: _Matrices, found: Scores) -> Replacement | None:
    if not (pair := _queries_and_keys(found.product)) or not _fit(*pair, v):
        return None
    passed = [*found.nodes, root]
    (q, q_scale), (k, k_scale) = (_unscaled(one, passed) for one in pair)
    frames = _frames(found, weights, q, k, v) if found.is_regrouped else None
    if not (masking := _masking(found, q, k)) or (found.is_regrouped and not frames):
        return None
    if frames:
        (queries, keys, values), grouped = (Step(regrouped, one.step(), frames[0]) for one in (q, k, v)), False
    else:
        queries, (keys, values, grouped) = q.step(), _keys_and_values(q, k, v)
    for operation, factor in found.factors:
        queries = Step(operation, queries, factor)
    function, mask, causal = masking
    options = dict(dropout_p=found.dropout_p, is_causal=causal, enable_gqa=grouped, softcap=found.softcap)
    step = Step(
        function,
        queries,
        keys,
        values,
        mask,
        {**options, "scale": found.scale * q_scale * k_scale},
        nodes.value(root).dtype,
    )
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
