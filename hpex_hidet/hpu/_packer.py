"""Taking the tensors out of nested containers, and putting others in their places."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass(frozen=True)
class _Place:
    index: int

    def __repr__(self) -> str:
        return f"#{self.index}"


def _replace(tree: Any, kind: type, replacement: Callable[[Any], Any]) -> Any:
    """A copy of the tuples, lists and dicts of `tree`, with each leaf of one kind replaced."""
    if isinstance(tree, kind):
        return replacement(tree)
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        for key, value in tree.items():
            twin[key] = _replace(value, kind, replacement)
        return twin
    if isinstance(tree, list | tuple):
        return getattr(tree, "_make", type(tree))([_replace(item, kind, replacement) for item in tree])
    return tree


class TensorPacker:
    def pack(self, tree: Any) -> tuple[tuple[Tensor, ...], Any]:
        """The tensors in `tree`, and its skeleton, in which the n-th of them prints as `#n`."""
        tensors: list[Tensor] = []

        def take(tensor: Tensor) -> _Place:
            tensors.append(tensor)
            return _Place(len(tensors) - 1)

        skeleton = _replace(tree, Tensor, take)
        return tuple(tensors), skeleton

    def unpack(self, tensors: Sequence[Tensor], skeleton: Any) -> Any:
        def put(place: _Place) -> Tensor:
            if place.index >= len(tensors):
                raise ValueError(f"tensors must have an entry for the skeleton's {place}, got {len(tensors)} entries")
            return tensors[place.index]

        return _replace(skeleton, _Place, put)
