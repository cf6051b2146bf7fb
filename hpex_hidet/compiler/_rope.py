"""Rotary embeddings: with a quarter turn, a half at a time, or as a product of complex numbers."""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import PatternExpr
from torch.fx import Node

from _hpex_kernels.rope.schedule import Pairing
from hpex_hidet._ops.rope import rotate_op
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._patterns import AnyOf, Half, Op, Operand, Product, Share, Sum, match
from hpex_hidet.compiler._replacement import Replacement, Step, stand_in


@stand_in
def rope(x: Tensor, cos: Tensor, sin: Tensor, pairing: Pairing, dtype: torch.dtype) -> Tensor:
    return rotate_op(x, cos, sin, None, pairing, False, dtype)


@stand_in
def for_both_halves(table: Tensor, pairing: Pairing) -> Tensor:
    return torch.stack((table, table), -2 if pairing == "halves" else -1).flatten(-2)


def _is_last(node: Node) -> bool:
    return nodes.is_axis(nodes.read(node).arguments["dim"], node)


def _joined(pairing: Pairing, first: PatternExpr, second: PatternExpr) -> PatternExpr:
    if pairing == "halves":
        return Op("cat", _is_last, tensors=[first, second])
    return Op("flatten view reshape", _merges_pairs, input=Op("stack", _is_last, tensors=[first, second]))


def _has_pairs_of(pairs: Node, rows: Node) -> bool:
    split, whole = nodes.value(pairs).shape, nodes.value(rows).shape
    return len(split) == len(whole) + 1 > 1 and nodes.hint(split[-1]) == 2 and split[:-2] == whole[:-1]


def _merges_pairs(node: Node) -> bool:
    return nodes.is_reshape(node) and _has_pairs_of(nodes.read(node).input, node)


def _splits_pairs(node: Node) -> bool:
    return nodes.is_reshape(node) and _has_pairs_of(node, nodes.read(node).input)


def _is_complex(node: Node) -> bool:
    return nodes.value(node).dtype is torch.complex64


def _fits(table: Node, x: Node, share: int) -> bool:
    """Whether it has an angle for each channel or each pair. The root has x's shape, so the rest broadcasts."""
    shape = nodes.value(table).shape
    return len(shape) > 0 and nodes.hint(shape[-1]) * share == nodes.hint(nodes.value(x).shape[-1])


COS, SIN, TURNS = Operand("cos"), Operand("sin"), Operand("turns", _is_complex)
_SHARES: dict[Pairing, tuple[Share, Share]] = {"halves": ("first", "second"), "neighbours": ("even", "odd")}


def _with_quarter_turn(x: Operand, pairing: Pairing, way: int) -> PatternExpr:
    a, b = (Half(x, share) for share in _SHARES[pairing])
    return Sum(Product(_joined(pairing, Product(b, coefficient=-1), a), SIN, coefficient=way), Product(x, COS))


def _by_halves(x: Operand, pairing: Pairing, way: int) -> PatternExpr:
    a, b = (Half(x, share) for share in _SHARES[pairing])
    first = Sum(Product(a, COS), Product(b, SIN, coefficient=-way))
    return _joined(pairing, first, Sum(Product(b, COS), Product(a, SIN, coefficient=way)))


def _real(root: Node, x: Operand, is_sum: bool) -> Iterator[Replacement]:
    for pairing, way in itertools.product(_SHARES, (1, -1)):
        if not (found := match((_with_quarter_turn if is_sum else _by_halves)(x, pairing, way), root)):
            continue
        rows, cos, sin = (found.kwargs[name] for name in ("x", "cos", "sin"))
        if all(_fits(table, rows, 1 if is_sum else 2) for table in (cos, sin)):
            tables = [cos, sin if way > 0 else Step(torch.neg, sin)]
            tables = tables if is_sum else [Step(for_both_halves, table, pairing) for table in tables]
            yield Replacement("rope", Step(rope, rows, *tables, pairing, nodes.value(root).dtype), found.nodes)


def _complex(root: Node, x: Operand) -> Iterator[Replacement]:
    numbers = Op("view_as_complex", input=Op("view reshape unflatten", _splits_pairs, input=x))
    product = AnyOf(Op("mul", input=numbers, other=TURNS), Op("mul", input=TURNS, other=numbers))
    found = match(Op("flatten view reshape", _merges_pairs, input=Op("view_as_real", input=product)), root)
    if found and _fits(turns := found.kwargs["turns"], rows := found.kwargs["x"], 2):
        table = Step(torch.flatten, Step(torch.view_as_real, Step(torch.resolve_conj, turns)), -2)
        yield Replacement("rope", Step(rope, rows, table, table, "cached", nodes.value(root).dtype), found.nodes)


def rotations(root: Node) -> Iterator[Replacement]:
    def is_like_root(node: Node) -> bool:
        """A table may be cut in halves too, but only x has the result's shape."""
        return nodes.is_float(node) and nodes.hints(nodes.value(node).shape) == nodes.hints(nodes.value(root).shape)

    x, call = Operand("x", is_like_root), nodes.read(last := nodes.uncast(root, []))
    source = nodes.read(nodes.uncast(call.input, [])).name
    if call.name in ("add", "sub") and "mul" in (source, nodes.read(nodes.uncast(call.arguments["other"], [])).name):
        if nodes.names_before(last) & {"cat", "flatten", "view", "reshape"}:
            yield from _real(root, x, is_sum=True)
    elif call.name == "cat" or source == "stack":
        yield from _real(root, x, is_sum=False)
    elif source == "view_as_real":
        yield from _complex(root, x)
