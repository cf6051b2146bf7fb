"""Gives a growing cache room to grow in, so that many steps have the same shapes and copy nothing.

The cache stays transformers' own. Its tensors become views of larger buffers, which are only ever appended to.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from _hpex_kernels.kernel import ceil_div, next_power_of_two
from hpex_hidet.hpu.graphs._tape import untracked
from hpex_hidet.integrations.transformers._masks import WindowedLength
from hpex_hidet.integrations.transformers._modules import is_plain

GrowingCache = Any
"""A `DynamicCache`, whose layers transformers declares more loosely than `form_of` allows."""

_FEWEST_TOKENS, _SHORTEST = 256, 32  # in the whole batch, and in each sequence
_LONGEST_STRETCH = 1024


def stretch_around(seen: int, batch: int) -> range:
    """The positions that share a room. A cache doubles while it is small, and then grows by equal steps."""
    first_end = max(next_power_of_two(_FEWEST_TOKENS // batch), _SHORTEST)
    if seen < first_end:
        return range(first_end)
    step = min(next_power_of_two(seen + 1) // 2, _LONGEST_STRETCH)
    return range(seen // step * step, ceil_div(seen + 1, step) * step)


def _window_of(layer: Any) -> int | None:
    return layer.sliding_window if layer.is_sliding else None


def _is_usual(layer: Any, batch: int, seen: int) -> bool:
    if type(layer) not in (DynamicLayer, DynamicSlidingWindowLayer) or getattr(layer, "record_past", False):
        return False
    kept = min(seen, (_window_of(layer) or seen + 1) - 1)
    tensors = layer.keys, layer.values
    is_whole = all(is_plain(t) and t.dim() == 4 and (t.shape[0], t.shape[2]) == (batch, kept) for t in tensors)
    return is_whole and layer.get_seq_length() == seen


def form_of(cache: GrowingCache, batch: int) -> Hashable | None:
    """All of a cache but its length and its values. None if no room can hold it."""
    seen, layers = cache.get_seq_length(), cache.layers
    if cache.offloading or not layers or not all(_is_usual(layer, batch, seen) for layer in layers):
        return None
    tensors = [tensor for layer in layers for tensor in (layer.keys, layer.values)]
    return *map(_window_of, layers), *((t.shape[1], t.shape[3], t.dtype, t.device) for t in tensors)


class Shelf(NamedTuple):
    """One layer's part of a room."""

    keys: Tensor
    values: Tensor
    origin: int
    """The position of the buffers' first token."""
    window: int | None


class _FixedLayer(DynamicLayer):
    """What a model sees of a shelf. As with a static cache, its mask hides the tokens that are still to come."""

    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, shelf: Shelf, seen: Tensor, place: Tensor) -> None:
        super().__init__()
        self.keys, self.values, self._origin, self.sliding_window = shelf
        self.is_initialized, self.is_sliding, self.device = True, shelf.window is not None, shelf.keys.device
        self._seen, self._place, self.updates = seen, place, 0

    def update(self, key_states: Tensor, value_states: Tensor, *others: Any, **keywords: Any) -> tuple[Tensor, Tensor]:
        self.updates += 1
        return self.keys.index_copy_(2, self._place, key_states), self.values.index_copy_(2, self._place, value_states)

    def get_seq_length(self) -> Any:
        return self._seen + self.updates if self.updates else self._seen

    def get_mask_sizes(self, queries: Any) -> tuple[int, int]:
        return WindowedLength.of(self.keys.shape[2], self.sliding_window), self._origin


def fixed_cache(shelves: list[Shelf], seen: Tensor) -> DynamicCache:
    """For one step, whose token has the position `seen`."""
    places = {origin: seen[None] - origin for origin in {shelf.origin for shelf in shelves}}
    cache = DynamicCache()
    cache.layers = [_FixedLayer(shelf, seen, places[shelf.origin]) for shelf in shelves]
    return cache


def _users(buffer: Tensor) -> int:
    return int(torch._C._storage_Use_Count(buffer.untyped_storage()._cdata))


class Room:
    """Takes in a cache that has a `form_of`, a layer at a time, so that no more than one is ever held twice."""

    def __init__(self, cache: GrowingCache, stretch: range) -> None:
        self.stretch, self.seen = stretch, cache.get_seq_length()
        self.shelves: list[Shelf] = []
        self._views: list[Tensor] = []
        for layer in cache.layers:
            self.shelves.append(shelf := self._new_shelf(layer))
            self._users_when_alone = _users(shelf.keys)
            self._take_in(layer, shelf)

    def _new_shelf(self, layer: Any) -> Shelf:
        window = _window_of(layer)
        origin = max(self.stretch.start - window + 1, 0) if window else 0
        # Zeros, as a kernel may multiply a hidden value by its weight of 0.
        keys, values = (
            t.new_zeros(*t.shape[:2], self.stretch.stop - origin, t.shape[3]) for t in (layer.keys, layer.values)
        )
        return Shelf(keys, values, origin, window)

    def _take_in(self, layer: Any, shelf: Shelf) -> None:
        keys, values = self._filled(shelf)
        layer.keys, layer.values = keys.copy_(layer.keys), values.copy_(layer.values)
        self._views += keys, values

    def _filled(self, shelf: Shelf) -> tuple[Tensor, Tensor]:
        kept = min(self.seen, shelf.window - 1) if shelf.window else self.seen
        first = self.seen - kept - shelf.origin
        return shelf.keys.narrow(2, first, kept), shelf.values.narrow(2, first, kept)

    def holds(self, cache: GrowingCache) -> bool:
        """Whether nothing has replaced the cache's tensors, as cropping and reordering do."""
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
        return list(map(id, tensors)) == list(map(id, self._views))

    def takes_back(self, cache: GrowingCache) -> bool:
        """Refills the same buffers from a cache of the same form, as beam search leaves it, unless a view is in use."""
        self._views = []
        buffers = (buffer for shelf in self.shelves for buffer in shelf[:2])
        if cache.get_seq_length() != self.seen or any(_users(each) > self._users_when_alone for each in buffers):
            return False
        for layer, shelf in zip(cache.layers, self.shelves, strict=True):
            self._take_in(layer, shelf)
        return True

    def advance(self, cache: GrowingCache) -> None:
        """Shows the cache the token that a step has written."""
        self.seen, self._views = self.seen + 1, []
        with untracked():
            for layer, shelf in zip(cache.layers, self.shelves, strict=True):
                layer.keys, layer.values = views = self._filled(shelf)
                self._views += views
                if shelf.window:
                    layer.cumulative_length = self.seen

    def vacate(self, cache: GrowingCache) -> None:
        """Leaves the cache with dense tensors of its own, as the stock model does."""
        held, self._views, self.shelves = set(map(id, self._views)), [], []
        for layer in cache.layers:
            if id(layer.keys) in held and id(layer.values) in held:
                layer.keys = layer.keys.clone(memory_format=torch.contiguous_format)
                layer.values = layer.values.clone(memory_format=torch.contiguous_format)
