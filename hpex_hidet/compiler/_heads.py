"""Attention's queries, keys and values, in whatever order of axes and with whatever repeats the model has them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from _hpex_kernels.attention.problem import MAX_HEAD
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._replacement import Step, stand_in


@stand_in
def arranged(x: Tensor, order: Sequence[int | None]) -> Tensor:
    """A permutation, in which None is a new axis."""
    new_axes = tuple(None if axis is None else slice(None) for axis in order)
    return x.permute([axis for axis in order if axis is not None])[new_axes]


class Matrices(NamedTuple):
    """A node's tensor, seen as `[..., tokens, channels]`."""

    node: Node
    order: tuple[int | None, ...]

    @classmethod
    def of(cls, node: Node, transposed: bool = False) -> "Matrices":
        order = tuple(range(nodes.value(node).dim()))
        return cls(node, (*order[:-2], *order[:-3:-1]) if transposed else order)

    @classmethod
    def by_letters(cls, node: Node, letters: str, wanted: str) -> "Matrices | None":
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
                return Matrices(source, order).step(), nodes.value(source).shape[heads]
            if nodes.is_reshape(node) and (single := _before_expansion(node, source, heads)):
                once = Step(torch.squeeze, single, heads + 1)
                return Matrices(node, order).step(once), nodes.value(single).shape[heads]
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


def keys_and_values(q: Matrices, k: Matrices, v: Matrices) -> tuple[Any, Any, bool]:
    """And whether they have lost repeats of their heads."""
    keys, values = k.unrepeated(), v.unrepeated()
    if keys and values and keys[1] == values[1] and len(q.shape) == 4 and q.shape[1] == k.shape[1] == v.shape[1]:
        return keys[0], values[0], True
    return k.step(), v.step(), False


def fit_our_op(q: Matrices, k: Matrices, v: Matrices) -> bool:
    if not all(len(one.shape) >= 2 and nodes.is_float(one.node) for one in (q, k, v)):
        return False
    is_small = all(nodes.hint(one.shape[-1]) <= MAX_HEAD and one.shape[-1] <= MAX_HEAD for one in (q, v))
    return is_small and q.shape[-1] == k.shape[-1] and k.shape[-2] == v.shape[-2]
