"""Continuous batching, as in `generate_batch`, on our paged attention.

Transformers admits an attention to it by name, and gathers every sequence's keys for each layer at each step. It has no
hook for either. So we wrap two methods of its manager, which go on as before for a model that does not have ours.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import continuous_batching

from hpex_hidet._ops.attention import varlen
from hpex_hidet.integrations.transformers._masks import decodes_with_ours

STEP = "hpex_hidet_step"
"""The keyword with which the cache hands a `Step` to attention."""
KEYWORDS = STEP, "read_index", "write_index", "block_table", "logits_indices", "logits_processor_args"

_FULL, _SLIDING = "FullAttentionCacheAllocator", "SlidingAttentionCacheAllocator"
_IS_OURS = "_hpex_hidet_attends"


class Pages(NamedTuple):
    keys: Tensor
    values: Tensor
    lengths: Tensor
    table: Tensor


class Step(NamedTuple):
    """One layer's part of a batch."""

    given: tuple[Tensor, Tensor]
    """The keys and values that the cache gave the model. With pages, they are only the new ones."""
    pages: Pages | None
    window: int | None
    allow_pages: Callable[[], None]
    """Says that the model hands attention just what the cache gives it, and so has no use for the old keys itself."""


def _table(allocator: Any, options: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Each sequence's length and pages. A window is a ring that may start anywhere, so its pages are single tokens."""
    is_ring, boundaries = type(allocator).__name__ == _SLIDING, options["cu_seq_lens_k"]
    read_index, write_index = (options[name][allocator.index] for name in ("read_index", "write_index"))
    page_size = 1 if is_ring else allocator.tokens_per_page
    starts = boundaries[:-1, None] + torch.arange(0, options["max_length_k"], page_size, device=boundaries.device)
    slots = read_index[starts.clamp(max=len(read_index) - 1)]
    if is_ring:
        newest = write_index[options["cu_seq_lens_q"][:-1, None].clamp(max=len(write_index) - 1)]
        slots = slots.where(slots != allocator.sentinel_index, newest)
    return boundaries.diff(), (slots // page_size).int()


class _InPlace:
    """Comes before transformers' cache, and leaves the old keys and values where they are."""

    layer_to_allocator: dict[int, Any]
    paged_layers: set[int]
    tables: dict[int, tuple[Tensor, Tensor]]

    def _can_page(self, allocator: Any, options: dict[str, Any]) -> bool:
        """Several new tokens of one sequence would overwrite keys in its ring that the first of them still sees."""
        kind, has_past = type(allocator).__name__, options["read_index"][allocator.index].numel() > 0
        fits = kind == _FULL or (kind == _SLIDING and options["max_length_q"] == 1)
        return fits and has_past and self.paged_layers.issuperset(allocator.layer_indices)

    def _pages(self, allocator: Any, layer: int, options: dict[str, Any]) -> Pages:
        if layer == allocator.layer_indices[0]:
            self.tables[allocator.index] = _table(allocator, options)
        keys, values = allocator._kv_page_views[layer]
        if type(allocator).__name__ == _SLIDING:
            keys, values = keys.flatten(0, 1)[:, None], values.flatten(0, 1)[:, None]
        return Pages(keys, values, *self.tables[allocator.index])

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, kwargs: dict[str, Any]) -> Any:
        allocator, read_index = self.layer_to_allocator[layer_idx], kwargs["read_index"]
        if is_paged := self._can_page(allocator, kwargs):
            kwargs["read_index"] = [index[:0] for index in read_index]  # with nothing to read, it only writes
        given = super().update(key_states, value_states, layer_idx, kwargs)  # type: ignore[misc]
        kwargs["read_index"] = read_index
        pages = self._pages(allocator, layer_idx, kwargs) if is_paged else None
        window = getattr(allocator, "sliding_window", None)
        kwargs[STEP] = Step(given, pages, window, functools.partial(self.paged_layers.add, layer_idx))
        return given


@functools.cache
def _in_place(cache_class: type) -> type:
    return type(cache_class.__name__, (_InPlace, cache_class), {})


def is_batching(options: dict[str, Any]) -> bool:
    """Whether attention is called for such a batch. A layer that left out the cache still has all layers' lengths."""
    return STEP in options or (isinstance(options.get("cu_seq_lens_k"), dict) and bool(options.get("is_causal")))


def attend(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """Takes `[1, heads, tokens, channels]`, and returns `[1, tokens, heads, channels]`."""
    step, scale, sinks = options[STEP], options.get("scaling"), options.get("s_aux")
    if key is step.given[0] and value is step.given[1]:
        step.allow_pages()
    elif step.pages:
        raise RuntimeError("this model has begun to change the keys that it gets from its cache; unpatch it")
    if step.pages:
        (keys, values, lengths, table), boundaries = step.pages, None
    else:
        keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
        boundaries, lengths, table = options["cu_seq_lens_k"], None, None
    if sinks is not None:
        sinks = sinks.to(torch.promote_types(query.dtype, torch.float32))
    tensors = query[0].transpose(0, 1), keys, values, options["cu_seq_lens_q"], boundaries, lengths, table, sinks
    first = varlen.prepare(*tensors, max_q=options["max_length_q"], max_k=options["max_length_k"])
    left, scale = -1 if step.window is None else step.window - 1, query.shape[3] ** -0.5 if scale is None else scale
    out: Tensor = varlen.output_op(*first, left, 0, float(scale), options.get("softcap"), 0)
    return out[None]


def register() -> None:
    """Releases that lack these methods keep their own ways."""
    manager: Any = continuous_batching.ContinuousBatchingManager
    switch = getattr(manager, "switch_to_cb_friendly_attn", None)
    build = getattr(manager, "_build_cache_and_batch_processor", None)
    if not (switch and build):
        return

    @functools.wraps(switch)
    def admit_ours(self: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        is_ours = decodes_with_ours(model)
        if vars(self).setdefault(_IS_OURS, is_ours) != is_ours:  # its buffers suit the attention that it began with
            raise RuntimeError(
                "the model's attention has changed since its continuous batching manager was made; "
                "call model.destroy_cached_continuous_batching_manager()"
            )
        if not is_ours:
            switch(self, model, *arguments, **keywords)

    @functools.wraps(build)
    def build_in_place(self: Any, *arguments: Any, **keywords: Any) -> Any:
        processor = build(self, *arguments, **keywords)
        if getattr(self, _IS_OURS, False):
            cache = processor.cache
            cache.__class__, cache.paged_layers, cache.tables = _in_place(cache.__class__), set(), {}
            cache.max_blocks_per_request = 0  # with its own table, it would leave the writing to FlashAttention
        return processor

    manager.switch_to_cb_friendly_attn, manager._build_cache_and_batch_processor = admit_ours, build_in_place
