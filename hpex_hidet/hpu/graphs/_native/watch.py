"""Hands what a `State` watches to `watch.h`, grouped by the dict that must be written for it to change."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from itertools import islice
from types import MappingProxyType
from typing import Any

from torch import Tensor

from hpex_hidet._watching import is_same

_VIEWS = {type(view) for each in ({0: 0}, OrderedDict({0: 0})) for view in (each.keys(), each.values())}


def _dict_read_by(reader: Callable[[], object]) -> object:
    """If the reader only looks up a name in it."""
    if type(reader) is not partial or getattr(reader.func, "__name__", None) != "get":
        return None
    if type(owner := getattr(reader.func, "__self__", None)) is MappingProxyType:
        (owner,) = gc.get_referents(owner)
    return owner if type(owner) is dict else None


def _dict_shown_by(container: Collection[Any], length: int) -> object:
    if type(container) not in _VIEWS:
        return None
    (owner,) = gc.get_referents(container)
    return owner if type(owner) is dict or length < 2 else None  # an OrderedDict keeps its order elsewhere


class NativeWatch:
    """`containers` come with their lengths, and `items` are theirs in a row. The tensors must be as they were."""

    def __init__(
        self,
        native: Any,
        readers: Iterable[tuple[Callable[[], object], object]],
        containers: Iterable[tuple[Collection[Any], int]],
        items: Iterable[object],
        instances: Iterable[tuple[object, type]],
        tensors: Sequence[Tensor],
    ) -> None:
        items = iter(items)
        readings: list[tuple[object, object]]
        readings = [(_dict_read_by(reader), (reader, False, (answer,))) for reader, answer in readers]
        readings += [(_dict_shown_by(each, size), (each, True, (*islice(items, size),))) for each, size in containers]
        owners = {id(owner): owner for owner, _ in readings}
        groups: dict[int, list[object]] = {address: [] for address in sorted(owners)}  # which suits the CPU's caches
        for owner, reading in readings:
            groups[id(owner)].append(reading)
        self._description = [*map(owners.get, groups)], [*groups.values()], [*instances], [*tensors], is_same
        self.has_changed: Callable[[None], bool] = native.bind_watch(self._description)
