"""`attn_implementation="hpex_hidet"`: the function that attends, under the contract of transformers' "sdpa"."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from hpex_hidet._ops.attention import call, spans
from hpex_hidet.integrations.transformers._masks import make_mask, unpack

NAME = "hpex_hidet"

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
    AttentionMaskInterface.register(NAME, make_mask)  # without it, transformers drops the padding mask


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
    cu_seq_lens_q: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, channels]`, and returns `[batch, tokens, heads, channels]` and no weights."""
    _refuse_what_is_not_computed(options)
    (mask, visible), causal = unpack(attention_mask, query.shape[2]), False
    if attention_mask is None and query.shape[2] > 1:  # a lone query is the newest token, which sees every key
        causal = bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    if cu_seq_lens_q is not None:
        visible = spans.intersection(visible, _packed_spans(cu_seq_lens_q, query, key))
    if position_bias is not None:
        mask = _biased(mask, position_bias)
    out = call.prepare(query, key, value, mask, visible, causal, scaling, dropout, True).output()
    return out.transpose(1, 2).contiguous(), None  # no copy: the result is laid out as the query's projection was


def _refuse_what_is_not_computed(options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _NOT_COMPUTED and value is not None and value is not False:
            raise NotImplementedError(
                f"hpex_hidet's attention does not compute {_NOT_COMPUTED[name]} ({name}); "
                'use model.set_attn_implementation("eager")'
            )


def _packed_spans(boundaries: Tensor, query: Tensor, key: Tensor) -> Tensor:
    batch, _, tokens, _ = query.shape
    if batch != 1 or key.shape[2] != tokens:
        raise NotImplementedError(
            "hpex_hidet's attention takes cu_seq_lens_q for one packed row with no earlier keys, "
            f"got {batch} rows of {tokens} queries and {key.shape[2]} keys"
        )
    return spans.of_boundaries(boundaries, query, key)


def _biased(mask: Tensor | None, bias: Tensor) -> Tensor:
    if mask is None:
        return bias
    return bias.where(mask, -torch.inf) if mask.dtype is torch.bool else bias + mask
