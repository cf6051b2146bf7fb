"""Sliding windows hide what they do in transformers.

optimum-habana's own window is one key too wide, and is lost or misplaced in decoding. Several families ignore theirs.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.gaudi._optimum.changes import Edit, Wrap


def _causal_mask(
    without_window: Callable[..., Tensor | None],
    attention_mask: Tensor | None,
    input_shape: Sequence[int],
    inputs_embeds: Tensor,
    past_key_values_length: int,
    sliding_window: int | None = None,
) -> Tensor | None:
    mask = without_window(attention_mask, input_shape, inputs_embeds, past_key_values_length)
    queries = input_shape[-1]
    keys = past_key_values_length + queries if mask is None else mask.shape[-1]
    if sliding_window is None or keys <= sliding_window or (attention_mask is not None and attention_mask.dim() == 4):
        return mask

    key = torch.arange(keys, device=inputs_embeds.device)
    query = key[-queries:, None]
    if queries == 1 and attention_mask is not None:  # a static cache goes on beyond the newest token
        query = (key * attention_mask.bool()).amax(-1).view(-1, 1, 1, 1)
    if mask is None:
        mask = inputs_embeds.new_zeros(input_shape[0], 1, queries, keys)
    return mask.masked_fill(key <= query - sliding_window, torch.finfo(mask.dtype).min)


def attend_from(newest: Tensor | None, layer: Any, *arguments: Any) -> Any:
    """GPT-Neo takes its window from the last row of `bias`, which suits only a cache that is full."""
    bias = layer.bias
    if newest is not None:
        layer.bias = bias.index_select(2, newest.view(1)).expand_as(bias)
    try:
        return layer._attn(*arguments)
    finally:
        layer.bias = bias


CHANGES = [
    Wrap(
        ".modeling_attn_mask_utils",
        "diagonal = token_idx - sliding_window - 1",
        "_gaudi_prepare_4d_causal_attention_mask",
        _causal_mask,
    ),
    Edit("starcoder2 qwen2_moe qwen3_moe", "inputs_embeds, past_seen_tokens,", "{} self.config.sliding_window,"),
    Edit(
        "qwen2 qwen3",
        "attention_mask=causal_mask,",
        "attention_mask=causal_mask if (window := decoder_layer.self_attn.sliding_window) is None else "
        "_gaudi_prepare_4d_causal_attention_mask("
        "attention_mask, (batch_size, seq_length), inputs_embeds, past_seen_tokens, window),",
    ),
    Edit(
        "gpt_neo",
        "self._attn(",
        "_repairs.windows.attend_from(None if layer_past is None or token_idx is None else token_idx - 1, self, ",
    ),
]
