"""The function that makes a model's mask.

It gives what the model's stock attention would have got. That is the mask of "sdpa", which is boolean or None, or for a
model that `follows_eager` the additive one of "eager". Where each query's keys lie in one run, it is a `LazyMask`.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel
from transformers.masking_utils import (
    ALL_MASK_ATTENTION_FUNCTIONS,
    and_masks,
    causal_mask_function,
    eager_mask,
    sdpa_mask,
    sliding_window_overlay,
)

from hpex_hidet._ops._core import capture
from hpex_hidet._ops.attention import spans
from hpex_hidet.integrations.transformers._lazy_mask import Sight, lazy

NAME = "hpex_hidet"
_FEW_QUERIES = 16  # their mask is small, and the decoding kernel takes no spans
_SEES_ALL = "bidirectional_mask_function"
_RUNS = (
    _SEES_ALL,
    "causal_mask_function",
    "sliding_window_overlay",
    "sliding_window_bidirectional_overlay",
    "chunked_overlay",
    "packed_sequence_mask_function",
)
"""Transformers' rules, and makers of rules, that show each query one run of keys around its own position."""

Rule = Callable[..., Any]
"""From indices of the batch, head, query and key, which broadcast, to whether that key is visible."""


class _Origin(NamedTuple):
    """What a mask was made from. All layers share it, so each other form of it is made once."""

    arguments: dict[str, Any]
    forms: dict[str, Tensor | None]


_origins = WeakIdKeyDictionary()


class WindowedLength(int):
    """The keys of a cache that stands for a sliding one, and holds older tokens than that would."""

    window: int | None

    @classmethod
    def of(cls, keys: int, window: int | None) -> "WindowedLength":
        length = cls(keys)
        length.window = window
        return length


def make_mask(**arguments: Any) -> Tensor | None:
    if isinstance(keys := arguments["kv_length"], WindowedLength) and keys.window:  # some models leave it to the cache
        arguments["mask_function"] = and_masks(arguments["mask_function"], sliding_window_overlay(keys.window))
    mask = _our_mask(**arguments)
    if mask is not None and not torch.compiler.is_compiling():
        _origins[mask] = _Origin(arguments, {})
    return mask


def follows_eager(config: Any) -> bool:
    """Whether the model was written for, or had before `patch`, an attention to which no mask means "not causal"."""
    name = getattr(getattr(config, "_stock", config), "_attn_implementation", NAME) or "eager"
    return _needs_eager_masks(type(config)) if name == NAME else name != "sdpa" and "flash" not in name


def _our_mask(*, config: Any = None, mask_function: Rule = causal_mask_function, **options: Any) -> Tensor | None:
    queries = options["q_length"] if "q_length" in options else len(options["cache_position"])
    shape, is_eager = (options["batch_size"], 1, queries, options["kv_length"]), follows_eager(config)
    stock = functools.partial(eager_mask if is_eager else sdpa_mask, config=config, mask_function=mask_function)
    has_spans = queries > _FEW_QUERIES and (queries <= shape[3] or _maker_of(mask_function) == _SEES_ALL)
    # A traced or exported program might go on without the lazy mask's class.
    is_recorded = torch.jit.is_tracing() or torch.compiler.is_exporting()  # type: ignore[attr-defined]
    if not (has_spans or is_eager) or is_recorded or options.get("use_vmap") or not _is_a_run(mask_function):
        return stock(**options)

    indices: list[Tensor] = []

    def hide_nothing(*index: Tensor) -> Tensor:
        indices.extend(index)
        return torch.ones_like(index[3], dtype=torch.bool)

    # Transformers works out the offsets and whether any mask is needed. With this rule, it only broadcasts the padding.
    if (padding := sdpa_mask(config=config, mask_function=hide_nothing, **options)) is None:
        if not is_eager:
            return None
        if not options.get("allow_is_causal_skip", True):
            return stock(**options)  # which is None too
        sight = Sight(causal=bool(queries > 1))
    elif not has_spans or (torch.compiler.is_compiling() and _takes_a_union(mask_function, *indices)):
        return stock(**options)
    else:
        visible = _spans_of(mask_function, *indices)
        is_padded = options.get("attention_mask") is not None
        sight = _with_padding(visible, padding[:, :, 0]) if is_padded else Sight(visible=visible)
    device = options["device"] if "device" in options else options.get("cache_position", torch.empty(0)).device
    return lazy(sight, shape, options.get("dtype", torch.float32) if is_eager else torch.bool, device)


def is_known(mask: Tensor | None) -> bool:
    """False for a caller's own mask, or for a copy of ours."""
    return mask is None or (not torch.compiler.is_compiling() and mask in _origins)


def for_flash_attention(mask: Tensor | None, name: str) -> Tensor | None:
    """For a known mask, what transformers would have made in its place."""
    if mask is None:
        return None
    arguments, forms = _origins[mask]
    if name not in forms:
        forms[name] = ALL_MASK_ATTENTION_FUNCTIONS[name](**arguments)
    return forms[name]


def spans_of_positions(position_ids: Tensor) -> Tensor | None:
    """For one row, in which a sequence starts wherever the lowest position comes again."""
    positions = position_ids.flatten()
    is_first, index = positions == positions.min(), torch.arange(len(positions), device=positions.device)
    if _can_read_values(is_first) and not is_first[1:].any():
        return None
    return spans.between((index * is_first).cummax(0).values, torch.full_like(index, len(index)))[None, None]


def _maker_of(rule: Rule) -> str | None:
    """The function of transformers that is this rule, or made it."""
    is_theirs = rule.__module__ == "transformers.masking_utils"
    return rule.__qualname__.partition(".")[0] if is_theirs else None


def _is_a_run(rule: Rule) -> bool:
    """Runs that meet are a run, and packing only moves them. A union, or a model's own rule, could be anything."""
    if (maker := _maker_of(rule)) == "and_masks" and torch.compiler.is_compiling():
        return True  # Dynamo cannot look into a closure, so `_takes_a_union` must watch it run
    if maker == "and_masks":
        return all(_is_a_run(part) for part in _enclosed(rule, "mask_functions"))
    if maker == "remap_positions_for_packed_sequence":
        return _is_a_run(_enclosed(rule, "mask_function"))
    return maker in _RUNS


def _enclosed(rule: Any, name: str) -> Any:
    return rule.__closure__[rule.__code__.co_freevars.index(name)].cell_contents


class _UnionWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        self.has_seen_one = False

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if function in (Tensor.__or__, Tensor.bitwise_or, torch.bitwise_or, Tensor.new_zeros):
            self.has_seen_one = True
        return function(*arguments, **(keywords or {}))


def _takes_a_union(rule: Rule, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> bool:
    watcher, first_key = _UnionWatcher(), key[..., :1]
    with watcher:
        rule(batch, head, query, first_key)
    return watcher.has_seen_one


def _spans_of(rule: Rule, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    """Finds both ends of each query's run of keys by bisection, whatever windows and packing the rule combines."""
    keys, offset = key.shape[3], key[..., :1]
    own = (query - offset).expand(len(batch), 1, -1, 1)
    if rule is causal_mask_function:
        return spans.between(torch.zeros_like(own[..., 0]), own[..., 0] + 1)
    if _maker_of(rule) == _SEES_ALL:  # in cross-attention, a query has no position among the keys
        return spans.between(torch.zeros_like(own[..., 0]), torch.full_like(own[..., 0], keys))
    ends, directions, step = own.expand(-1, -1, -1, 2), 2 * torch.arange(2, device=key.device) - 1, 1
    while 2 * step < keys:
        step *= 2
    while step:
        further = (ends + step * directions).clamp(0, keys - 1)
        ends, step = further.where(rule(batch, head, query, further + offset), ends), step // 2
    return spans.between(ends[..., 0], ends[..., 1] + 1)


def _with_padding(visible: Tensor, real: Tensor) -> Sight:
    """`real` is `[batch, 1, keys]`."""
    keys = real.shape[2]
    first, end = real.int().argmax(2, keepdim=True), keys - real.flip(2).int().argmax(2, keepdim=True)
    visible = spans.intersection(visible, spans.between(first, end))
    if not (_can_read_values(real) and torch.equal(real.sum(2, keepdim=True), end - first)):
        return Sight(visible=visible, real=real[:, :, None], may_be_blind=True)
    return Sight(visible=visible, may_be_blind=bool((visible[..., 0] >= visible[..., 1]).any()))


def _can_read_values(tensor: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._is_tracing() or tensor.is_meta:
        return False
    return not capture.is_under_way()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _needs_eager_masks(config_class: type) -> bool:
    """Transformers lets any model ask for us, even one that does not support "sdpa"."""
    return _lacks_sdpa(config_class)


@functools.cache
def _lacks_sdpa(config_class: type) -> bool:
    models = [model for model in _descendants(PreTrainedModel) if model.config_class is config_class]
    return bool(models) and not any(model._supports_sdpa for model in models)


def _descendants(base: type) -> Iterator[Any]:
    child: type
    for child in base.__subclasses__():
        yield child
        yield from _descendants(child)


def decodes_with_ours(model: Any) -> bool:
    """In a model of several parts only the decoder's config says so, as its parent's `text_config` is the stock one."""
    return bool(getattr(model.get_decoder(), "config", model.config)._attn_implementation == NAME)
