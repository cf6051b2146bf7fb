"""`attn_implementation="hpex_hidet"`: the function that attends.

It computes what transformers' "sdpa" does, or "eager" where `_masks.follows_eager`, with soft caps and sinks. No
keyword is dropped unless it is known to change nothing, and `knows(keywords)` tells whether all are computed or
harmless. A call that we cannot compute goes to the attention that the module had before `patch`, and otherwise raises.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from _hpex_kernels.attention.problem import MAX_HEAD
from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops.attention import call, spans
from hpex_hidet.integrations.transformers import _batching, _masks, _race
from hpex_hidet.integrations.transformers._lazy_mask import Sight, dense, sight_of

NAME = _masks.NAME
STOCK_CONFIG = "_hpex_hidet_stock_config"
"""The attribute in which a patched module keeps the config that it had."""

_COMPUTED = "attention_mask", "dropout", "scaling", "is_causal", "position_bias", "softcap", "s_aux", "cu_seq_lens_q"
# Models hand all their own keywords down to attention.
_HARMLESS = (
    *("sliding_window", "position_ids", "cache_position"),  # the mask has them
    *("cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "deterministic"),  # for other kernels
    *("use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep"),
    *("labels", "shift_labels", "num_items_in_batch", "ignore_index"),
    *("input_ids", "token_type_ids", "mm_token_type_ids", "position_embeddings", "encoder_hidden_states"),
    "tokenizer",  # `generate` has it for `stop_strings`
)
_KNOWN = frozenset((*_COMPUTED, *_HARMLESS))
_MEANINGS = {
    "sinks": "attention sinks for each token",
    "head_mask": "head masks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "output_attentions": "attention weights",
}


def knows(keywords: Iterable[str]) -> bool:
    """Whether a call that sets these keywords can be ours."""
    return _KNOWN.issuperset(keywords)


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _masks.make_mask)  # without it, transformers drops the padding mask
    _batching.register()


class _Request(NamedTuple):
    """All of a call but its queries, keys and values."""

    module: nn.Module
    mask: Tensor | None
    sight: Sight | None
    """What our kernels take in place of the mask, if they can."""
    dropout: float
    scaling: float | None
    causal: bool
    options: dict[str, Any]
    flash: str | None
    """The FlashAttention that the model had before `patch`, if it had one."""


def attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, Tensor | None]:
    """Takes `[batch, heads, tokens, channels]`, and returns `[batch, tokens, heads, channels]` and no weights."""
    if _batching.is_batching(options):
        return _in_a_continuous_batch(query, key, value, options), None
    stock = vars(module).get(STOCK_CONFIG)
    obstacle = _obstacle(query, key, value, attention_mask, options)
    if obstacle and stock is None:
        raise NotImplementedError(
            f'hpex_hidet\'s attention does not compute {obstacle}; use model.set_attn_implementation("eager")'
        )
    request = _request(module, query, key, attention_mask, options)
    if obstacle:
        return _as_before_patch(request, query, key, value, attention_mask)
    # A model that asked for our attention has no other, and "sdpa" has no cap or sinks. FlashAttention's form of a
    # mask can be had only from its origin, and "sdpa" in its place would take memory for every score.
    is_extended = any(options.get(name) is not None for name in ("position_bias", "softcap", "s_aux"))
    if stock is None or is_extended or (request.flash and not _masks.is_known(attention_mask)):
        return _ours(request, query, key, value), None
    return _race.run(_RACE, request, query, key, value, trains=module.training), None


def _in_a_continuous_batch(query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Tensor:
    """No other attention can take such a call, as transformers has made no mask for it."""
    own = {name: option for name, option in options.items() if name not in (*_batching.KEYWORDS, "cu_seq_lens_q")}
    obstacle = _obstacle(query, key, value, None, own)
    if options.get("position_bias") is not None:
        obstacle = "position biases"
    if _batching.STEP not in options:
        obstacle = "a layer that has no cache of its own"
    if obstacle:
        raise NotImplementedError(f"in continuous batching, hpex_hidet does not compute {obstacle}; unpatch the model")
    return _batching.attend(query, key, value, options)


def _obstacle(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: dict[str, Any]) -> str | None:
    """What the call asks for that we do not compute."""
    for name, option in options.items():
        if name not in _KNOWN and option is not None and not (option is False and name in _MEANINGS):
            return f"{_MEANINGS.get(name, 'a keyword that it does not know')} ({name})"
    if not query.dim() == key.dim() == value.dim() == 4 or max(query.shape[3], value.shape[3]) > MAX_HEAD:
        return f"queries of shape {list(query.shape)} on values of shape {list(value.shape)}"
    if not (query.dtype is key.dtype is value.dtype or autocast_dtype(query)):
        return f"queries of {query.dtype} on keys of {key.dtype} and values of {value.dtype}"
    (batch, heads, queries, _), keys = query.shape, key.shape[2]
    if mask is not None and not (isinstance(mask, Tensor) and (mask.shape[-1] == keys or mask.shape[-1] == 1)):
        return f"a {type(mask).__name__} of shape {list(mask.shape)} as the mask of {keys} keys"
    if (sinks := options.get("s_aux")) is not None and sinks.shape != (heads,):
        return f"attention sinks of shape {list(sinks.shape)} for {heads} heads (s_aux)"
    if options.get("cu_seq_lens_q") is not None and not (batch == 1 and keys == queries):
        return f"cu_seq_lens_q but for one packed row with no earlier keys, got {batch} x {queries} on {keys} keys"
    return None


def _request(module: nn.Module, query: Tensor, key: Tensor, mask: Tensor | None, options: dict[str, Any]) -> _Request:
    stock, dropout = vars(module).get(STOCK_CONFIG), options.get("dropout", 0.0)
    flash = stock._attn_implementation if stock and "flash" in (stock._attn_implementation or "") else None
    sight, causal = sight_of(mask), False
    if _masks.follows_eager(getattr(module, "config", None)):
        dropout = dropout if module.training else 0.0
    elif mask is None and query.shape[-2] > 1:  # a lone query is the newest token, which sees every key
        is_causal = options.get("is_causal")
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if mask is not None and sight is not None:
        fits = mask.shape == (query.shape[0], 1, query.shape[-2], key.shape[-2])
        is_additive = mask.dtype is not torch.bool or options.get("position_bias") is not None
        if not fits or (sight.may_be_blind and is_additive and options.get("s_aux") is None):  # a sink takes it all
            sight = None
        elif sight.visible is None:
            causal, mask, sight = sight.causal, None, None
    return _Request(module, mask, sight, dropout, options.get("scaling"), causal, options, flash)


def _ours(request: _Request, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    sight, options = request.sight, request.options
    mask, visible = (dense(request.mask), None) if sight is None else (sight.real, sight.visible)
    if (packed := _packed_spans(request, query, key)) is not None:
        visible = spans.intersection(visible, packed)
    if options.get("position_bias") is not None:
        mask = _biased(mask, options["position_bias"])
    prepared = call.prepare(query, key, value, mask, visible, request.causal, request.scaling, request.dropout, True)
    out = prepared.output(options.get("softcap"), options.get("s_aux"))
    return out.transpose(1, 2).contiguous()  # no copy: the result is laid out as the query's projection was


def _stock(request: _Request, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """FlashAttention if the model had it, and otherwise "sdpa", which is never slower than "eager"."""
    if request.flash:
        return _by_flash_attention(request, request.flash, query, key, value)
    mask, causal = dense(request.mask), request.causal
    if (packed := _packed_spans(request, query, key)) is not None:
        visible = spans.as_mask(spans.up_to_itself(packed, query) if causal else packed, key.shape[2])
        mask = visible if mask is None else mask & visible if mask.dtype is torch.bool else _biased(visible, mask)
    return sdpa_attention_forward(request.module, query, key, value, mask, request.dropout, request.scaling, causal)[0]


def _as_before_patch(request: _Request, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Any:
    module, name = request.module, vars(request.module)[STOCK_CONFIG]._attn_implementation or "eager"
    if request.flash and _masks.is_known(mask):
        return _by_flash_attention(request, name, query, key, value), None
    if name == "eager":
        return _eager_attention_of(type(module))(module, query, key, value, dense(mask), **request.options)
    function = sdpa_attention_forward if request.flash else ALL_ATTENTION_FUNCTIONS[name]
    return function(module, query, key, value, dense(mask), **request.options)


def _eager_attention_of(kind: type) -> Callable[..., Any]:
    """Each model has its own, which only the code that calls us names."""
    for base in kind.__mro__:
        for method in filter(inspect.isfunction, vars(base).values()):
            code, names = inspect.unwrap(method).__code__, inspect.unwrap(method).__globals__
            for name in code.co_names:
                if "eager" in name and "attention_forward" in name and name in names:
                    function: Callable[..., Any] = names[name]
                    return function
    raise NotImplementedError(f"hpex_hidet cannot find the eager attention of {kind.__name__}; unpatch the model")


class _WithStockConfig:
    """A view of a module. Transformers reads from its config which FlashAttention to load."""

    def __init__(self, module: nn.Module) -> None:
        self._module, self.config = module, vars(module)[STOCK_CONFIG]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _by_flash_attention(request: _Request, name: str, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if request.causal:  # our triangle starts at the first key, and its own ends at the last
        key, value = key[:, :, : query.shape[2]], value[:, :, : query.shape[2]]
    module, mask = _WithStockConfig(request.module), _masks.for_flash_attention(request.mask, name)
    settings = dict(request.options)
    if request.mask is None and query.shape[2] > 1:
        settings["is_causal"] = request.causal
    return ALL_ATTENTION_FUNCTIONS[name](module, query, key, value, mask, **settings)[0]


def _kind(request: _Request, query: Tensor, key: Tensor, value: Tensor) -> Hashable:
    (batch, heads, queries, head), (_, kv_heads, keys, _), mask = query.shape, key.shape, request.mask
    return (
        f"against {request.flash or 'sdpa'}",
        "up to {} x {} queries on {} keys".format(*map(next_power_of_two, (batch, queries, keys))),
        f"{heads} heads of {head} on {kv_heads}",
        "causal" if request.causal else mask is not None and f"{mask.dtype} mask",
        request.options.get("cu_seq_lens_q") is not None and "packed",
        (window := request.options.get("sliding_window")) and f"window of {window}",
        request.dropout > 0 and "dropout",
    )


_RACE = _race.Race("attention", _ours, _stock, _kind)


def _packed_spans(request: _Request, query: Tensor, key: Tensor) -> Tensor | None:
    (batch, _, tokens, _), boundaries = query.shape, request.options.get("cu_seq_lens_q")
    is_one_row = batch == 1 and key.shape[2] == tokens
    if boundaries is None:  # FlashAttention also finds sequences by their positions where the mask does not
        positions = request.options.get("position_ids") if request.flash and is_one_row else None
        return None if positions is None else _masks.spans_of_positions(positions)
    return spans.of_boundaries(boundaries, query, key)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, torch.finfo(bias.dtype).min) if mask.dtype is torch.bool else bias + mask
