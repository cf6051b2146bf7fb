"""What `fp8_autocast` sets. It is one for all threads, since autograd recomputes on threads of its own."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling, Format

_fields_of = attrgetter(*(field.name for field in fields(DelayedScaling)))
_checked_recipes: list[tuple[tuple[Any, ...], DelayedScaling]] = []
_MOST_CHECKED_RECIPES = 32


def checked(recipe: DelayedScaling) -> DelayedScaling:
    """A private copy of the recipe as it is now. Equal recipes share one, and so share HPU graphs."""
    for values, known in _checked_recipes:
        if values == _fields_of(recipe):
            return known
    known = copy.copy(recipe)
    DelayedScaling.__post_init__(known)  # its fields may have been set since it was made
    _checked_recipes[:] = [(_fields_of(known), known), *_checked_recipes[:_MOST_CHECKED_RECIPES]]
    return known


class Settings:
    """Each module holds this object, so its HPU graphs are recorded again when one of these attributes differs."""

    def __init__(self) -> None:
        self.enabled = False
        self.recipe = checked(given_recipe)
        self.manual_mode: bool | None = None
        self.group: dist.ProcessGroup | None = None
        """The ranks that share their amaxes, if there are several."""

    def __reduce__(self) -> str:
        return "settings"  # a copy of a module holds the same one


given_recipe = DelayedScaling()
"""The user's own, which may be a new object at every step."""
settings = Settings()


def current() -> dict[str, Any]:
    return vars(settings) | {"recipe": given_recipe}


@contextmanager
def using(*, recipe: DelayedScaling, **others: Any) -> Iterator[None]:
    global given_recipe
    outer, outer_recipe = dict(vars(settings)), given_recipe
    vars(settings).update(others, recipe=checked(recipe))
    given_recipe = recipe
    try:
        yield
    finally:
        vars(settings).update(outer)
        given_recipe = outer_recipe


def dtypes_of(format: Format) -> tuple[torch.dtype, torch.dtype]:
    """Of the forward and the backward pass."""
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    return e5m2 if format is Format.E5M2 else e4m3, e4m3 if format is Format.E4M3 else e5m2


def rounds_gradients_stochastically(format: Format) -> bool:
    forced = os.environ.get("PT_TE_FORCE_SR_BWD", "")
    if forced not in ("", "0", "1"):
        raise ValueError(f"PT_TE_FORCE_SR_BWD must be 0 or 1, got {forced!r}")
    return forced == "1" if forced else format is Format.HYBRID
