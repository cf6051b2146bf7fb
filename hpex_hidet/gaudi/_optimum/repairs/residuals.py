"""Residuals are added where transformers adds them, and not in place, which changes the caller's `inputs_embeds`."""

from typing import Any

from torch import Tensor

from hpex_hidet.gaudi._optimum.changes import Edit, Wrap


def _gemma_after_attention(_: Any, layer: Any, hidden_states: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
    """optimum-habana normalizes before it adds."""
    residual = residual + layer.self_attn.post_attn_forward(hidden_states)
    return layer.mlp.pre_mlp_forward(layer.post_attention_layernorm(residual)), residual


CHANGES = [
    Wrap(
        "gemma",
        "self.post_attention_layernorm(hidden_states) if self.training:",
        "GaudiGemmaDecoderLayer.post_attn_pre_mlp",
        _gemma_after_attention,
    ),
    Edit(
        "llama qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3 starcoder2 baichuan",
        "residual.add_(hidden_states)",
        "residual = residual + hidden_states",
    ),
    Edit("falcon", "residual.add_(out) return residual", "return residual + out"),
]
