"""Tokens get the positions that transformers gives them."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.gaudi._optimum.changes import PACKAGE, Edit, Wrap


def _counted(mask: Tensor, of_padding: int, cached: int, token_idx: Tensor | None) -> Tensor:
    """The positions of the tokens that are not yet cached."""
    positions = (mask.long().cumsum(1) - 1).masked_fill(mask == 0, of_padding)
    return positions[:, token_idx.view(1) - 1] if cached and token_idx is not None else positions[:, cached:]


def _embed_for_opt(
    _: Any,
    embedding: Any,
    attention_mask: Tensor,
    past_key_values_length: int = 0,
    position_ids: Tensor | None = None,
    token_idx: Tensor | None = None,
) -> Tensor:
    """In decoding, optimum-habana's position is one too far, and counts the padding."""
    if position_ids is None:
        position_ids = _counted(attention_mask, -1, past_key_values_length, token_idx)
    return torch.nn.Embedding.forward(embedding, position_ids + embedding.offset)


def _inputs_for_opt(original: Callable[..., dict[str, Any]], *arguments: Any, **options: Any) -> dict[str, Any]:
    inputs = original(*arguments, **options)
    if (mask := inputs["attention_mask"]) is not None:
        cached = cache[0][0].shape[2] if (cache := inputs["past_key_values"]) else 0
        inputs["position_ids"] = _counted(mask, 1, cached, inputs["token_idx"])
    return inputs


def _inputs_as_for_gemma2(_: Any, *arguments: Any, **options: Any) -> Any:
    """Gemma 3 inherits a method that knows nothing of static shapes, and so takes the positions of padding."""
    gemma2 = importlib.import_module(f"{PACKAGE}.models.gemma2.modeling_gemma2")
    return gemma2.GaudiGemma2ForCausalLM.prepare_inputs_for_generation(*arguments, **options)


CHANGES = [
    Wrap("opt", "token_idx + self.offset", "GaudiOPTLearnedPositionalEmbedding.forward", _embed_for_opt),
    Wrap("opt", "token_idx + self.offset", "GaudiOPTForCausalLM.prepare_inputs_for_generation", _inputs_for_opt),
    Edit("opt", "mask_seq_length = past_key_values_length", "{} + (seq_length if token_idx is None else 0)"),
    Edit(
        "mistral",
        "past_key_values_length = 0",
        "past_key_values_length = past_key_values[0][0].shape[2] if past_key_values and token_idx is None else 0",
    ),
    Edit(
        "gpt_bigcode",
        "if attention_mask is not None and len(attention_mask.shape) == 2 and",
        "{} token_idx is not None and",
    ),
    Edit(  # the fused call would skip putting the pairs of channels in order, which the cached keys get
        "deepseek_v2",
        "= apply_customized_rope(q_pe, k_pe, cos, sin, position_ids)",
        "= [apply_rotary_pos_emb(states, cos, sin, position_ids) for states in (q_pe, k_pe)]",
    ),
    Edit("deepseek_v2 deepseek_v3", "past_key_values[0][0].shape[2]", "past_key_values[0][0].shape[-2]"),  # no heads
    Wrap(
        "gemma3",
        "class GaudiGemma3ForCausalLM(Gemma3ForCausalLM):",
        "GaudiGemma3ForCausalLM.prepare_inputs_for_generation",
        _inputs_as_for_gemma2,
    ),
]
