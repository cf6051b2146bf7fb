"""`attn_implementation="hpex_hidet"`: the function that attends, under the contract of transformers' "sdpa"."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops.attention import call, spans
from hpex_hidet.integrations.transformers import _masks, _race

NAME = "hpex_hidet"
STOCK_CONFIG = "_hpex_hidet_stock_config"
"""The attribute in which a patched module keeps the config that it had."""

# Models pass these to every implementation, and one that ignored them would compute something else in silence.
_NOT_COMPUTED = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "head_mask": "head masks",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "output_attentions": "attention weights",
}


def register() -> None:
    AttentionInterface.register(NAME, attend)
    AttentionMaskInterface.register(NAME, _masks.make_mask)  # without it, transformers drops the padding mask


class _Request(NamedTuple):
    """All of a call but its queries, keys and values."""

    module: nn.Module
    mask: Tensor | None
    dropout: float
    scaling: float | None
    causal: bool
    position_bias: Tensor | None
    options: dict[str, Any]
    flash: str | None
    """The FlashAttention that the model had before `patch`, if it had one."""


def attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, channels]`, and returns `[batch, tokens, heads, channels]` and no weights."""
    _refuse_what_is_not_computed(options)
    causal = False
    if attention_mask is None and query.shape[2] > 1:  # a lone query is the newest token, which sees every key
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    stock = vars(module).get(STOCK_CONFIG)
    flash = stock._attn_implementation if stock and "flash" in (stock._attn_implementation or "") else None
    request = _Request(module, attention_mask, dropout, scaling, causal, position_bias, options, flash)
    # A model that asked for our attention has no other. FlashAttention's form of a mask can be had only from its
    # origin, and "sdpa" in its place would take memory for every score.
    if stock is None or position_bias is not None or (flash and not _masks.is_known(attention_mask)):
        return _ours(request, query, key, value), None
    return _race.run(_RACE, request, query, key, value, trains=module.training), None


def _ours(request: _Request, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    mask, visible = _masks.unpack(request.mask, query.shape[2])
    if (packed := _packed_spans(request, query, key)) is not None:
        visible = spans.intersection(visible, packed)
    if request.position_bias is not None:
        mask = _biased(mask, request.position_bias)
    out = call.prepare(
        query, key, value, mask, visible, request.causal, request.scaling, request.dropout, True
    ).output()
    return out.transpose(1, 2).contiguous()  # no copy: the result is laid out as the query's projection was


def _stock(request: _Request, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """FlashAttention if the model had it, and otherwise "sdpa", which is never slower than "eager"."""
    if request.flash:
        return _by_flash_attention(request, request.flash, query, key, value)
    mask, causal = _masks.for_sdpa(request.mask, query.shape[2], key.shape[2]), request.causal
    if (packed := _packed_spans(request, query, key)) is not None:
        visible = spans.as_mask(spans.up_to_itself(packed, query) if causal else packed, key.shape[2])
        mask = visible if mask is None else mask & visible if mask.dtype is torch.bool else _biased(visible, mask)
    return sdpa_attention_forward(request.module, query, key, value, mask, request.dropout, request.scaling, causal)[0]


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
    settings = {"dropout": request.dropout, "scaling": request.scaling, **request.options}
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


def _refuse_what_is_not_computed(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _NOT_COMPUTED and value is not None and value is not False:
            raise NotImplementedError(
                f"hpex_hidet's attention does not compute {_NOT_COMPUTED[name]} ({name}); "
                'use model.set_attn_implementation("eager")'
            )


def _packed_spans(request: _Request, query: Tensor, key: Tensor) -> Tensor | None:
    (batch, _, tokens, _), boundaries = query.shape, request.options.get("cu_seq_lens_q")
    is_one_row = batch == 1 and key.shape[2] == tokens
    if boundaries is None:  # FlashAttention also finds sequences by their positions where the mask does not
        positions = request.options.get("position_ids") if request.flash and is_one_row else None
        return None if positions is None else _masks.spans_of_positions(positions)
    if not is_one_row:
        raise NotImplementedError(
            "hpex_hidet's attention takes cu_seq_lens_q for one packed row with no earlier keys, "
            f"got {batch} rows of {tokens} queries and {key.shape[2]} keys"
        )
    return spans.of_boundaries(boundaries, query, key)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype is torch.bool else bias + mask
