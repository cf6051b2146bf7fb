"""What `fp8_autocast` sets. Each thread has its own regions, as it has for torch's autocast."""

import copy
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist

from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling, Format
from hpex_hidet.hpu.graphs import _frozen

_fields_of = attrgetter(*(each.name for each in fields(DelayedScaling)))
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


@dataclass(eq=False)
class Region:
    enabled: bool = False
    recipe: DelayedScaling = field(default_factory=DelayedScaling)
    """The user's own, which may be a new object at every step."""
    manual_mode: bool | None = None
    group: dist.ProcessGroup | None = None
    """The ranks that share their amaxes, if there are several."""

    def as_settings(self) -> dict[str, Any]:
        return vars(self) | {"recipe": checked(self.recipe)}


class Settings(threading.local):
    """The innermost region's. Each module holds this object, so its HPU graphs are recorded again when they differ."""

    enabled: bool

    def __init__(self) -> None:
        vars(self).update(Region().as_settings())

    def __reduce__(self) -> str:
        return "settings"  # a copy of a module holds the same one


class _Thread(threading.local):
    def __init__(self) -> None:
        self.regions = [Region()]
        """The first stands for being outside them all."""
        self.checkpointing = 0
        """How many `activation_checkpointing()` are open."""


settings, thread = Settings(), _Thread()


def current() -> Region:
    return thread.regions[-1]


def is_in_a_region() -> bool:
    return len(thread.regions) > 1


def set_manual_mode(mode: bool | None) -> None:
    current().manual_mode = vars(settings)["manual_mode"] = mode


# Gaudi programs keep one cached copy of a model that measures and one that does not, and choose by calling one.
_frozen.SETTINGS.append(_frozen.Setting(lambda: current().manual_mode, set_manual_mode, lambda: current().enabled))


@contextmanager
def inside(region: Region) -> Iterator[None]:
    """Generators and tasks may leave their regions in any order, and on another thread."""
    regions, shown = thread.regions, vars(settings)
    shown.update(region.as_settings())
    regions.append(region)
    try:
        yield
    finally:
        regions.remove(region)
        shown.update(regions[-1].as_settings())


def dtypes_of(format: Format) -> tuple[torch.dtype, torch.dtype]:
    """Of the forward and the backward pass."""
    e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
    return e5m2 if format is Format.E5M2 else e4m3, e4m3 if format is Format.E4M3 else e5m2


def rounds_gradients_stochastically(format: Format) -> bool:
    forced = os.environ.get("PT_TE_FORCE_SR_BWD", "")
    if forced not in ("", "0", "1"):
        raise ValueError(f"PT_TE_FORCE_SR_BWD must be 0 or 1, got {forced!r}")
    return forced == "1" if forced else format is Format.HYBRID
