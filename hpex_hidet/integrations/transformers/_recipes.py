"""Values that are cheap to work out again: a norm's result, or a gate's product.

Their own op keeps its inputs for backward anyway. A linear layer that reads one keeps those too, and not the value.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary


class Recipe(NamedTuple):
    make: Callable[..., Tensor]
    sources: tuple[Tensor, ...]
    versions: list[int]
    """The value's and the sources', when it was made."""


_recipes = WeakIdKeyDictionary()


def _versions(*tensors: Tensor) -> list[int]:
    return [tensor._version for tensor in tensors]


def is_wanted(value: Tensor) -> bool:
    """A compiler decides for itself what to keep."""
    return value.requires_grad and not torch.compiler.is_compiling()


def keep(value: Tensor, make: Callable[..., Tensor], *sources: Tensor) -> None:
    """`make(*sources)` gives the value again, bit for bit."""
    _recipes[value] = Recipe(make, sources, _versions(value, *sources))


def of(value: Tensor) -> Recipe | None:
    recipe: Recipe | None = _recipes.get(value) if is_wanted(value) else None
    return recipe if recipe and recipe.versions == _versions(value, *recipe.sources) else None
