"""A cache holds every token so far.

Without static shapes, optimum-habana overwrites a cache that has as many tokens as the new input, where it should
append. It tells a new cache by that shape, so here a new one starts empty.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet.gaudi._optimum.changes import Edit, Wrap

_GROWING = "mistral mixtral phi qwen2 qwen2_moe qwen3 qwen3_moe gemma gemma2 gemma3 starcoder2 gpt_oss"
_NOT_ALLOCATED = -1


def _update(original: Callable[..., Tensor], *arguments: Any) -> Tensor:
    cache, new, dim, token_idx, prompt_length = arguments[-5:]
    if cache.shape[dim] == 0:
        return new
    if token_idx is None and prompt_length == _NOT_ALLOCATED:
        return torch.cat([cache, new], dim)
    return original(*arguments)


def _mamba_inputs(original: Callable[..., dict[str, Any]], model: Any, input_ids: Tensor, **options: Any) -> Any:
    """With static shapes, only the prompt's last token would reach the state."""
    if options.get("token_idx") is not None and options.get("cache_params") is None:
        tokens = int(options.pop("token_idx"))
        input_ids, options["cache_position"] = input_ids[:, :tokens], input_ids.new_zeros(1)
        if options.get("attention_mask") is not None:
            options["attention_mask"] = options["attention_mask"][:, :tokens]
    return original(model, input_ids, **options)


def _starting_empty(places: str, states: str, no_tokens: str = ":, :, :0") -> Edit:
    shape = f"({states}[{no_tokens}] if token_idx is None else {states}).shape"
    return Edit(places, f"torch.zeros({states}.shape,", f"torch.zeros({shape},")


CHANGES = [
    _starting_empty(_GROWING, "key_states"),
    _starting_empty("falcon", "key_layer"),
    _starting_empty("deepseek_v2 deepseek_v3", "compressed_kv", ":, :0"),
    _starting_empty("deepseek_v2 deepseek_v3", "k_pe", ":, :0"),
    _starting_empty("deepseek_v2", "k_pe_cache", ":, :0"),
    Wrap(
        ".models.modeling_all_models gemma qwen2_moe deepseek_v2 deepseek_v3",
        "if prev.shape == cur.shape:",
        "KVCache.update",
        _update,
    ),
    Edit(".modeling_attn_mask_utils", "past_key_values_length - tgt_len", "past_key_values_length"),
    Wrap(
        "mamba",
        "input_ids = torch.index_select(input_ids, 1, idx)",
        "gaudi_MambaForCausalLM_prepare_inputs_for_generation",
        _mamba_inputs,
    ),
    Edit(  # a static mask has its place for the new token already
        "mamba",
        'model_kwargs["attention_mask"] =',
        "{} attention_mask.index_fill(1, token_idx, 1) if token_idx is not None else",
    ),
    Edit(  # BLOOM's cache has another layout than the one that internal buckets pad, so it gets plain buckets
        ".generation.utils",
        "self._validate_assistant(assistant_model, tokenizer, assistant_tokenizer)",
        "{}; generation_config.bucket_internal = "
        'generation_config.bucket_internal and self.config.model_type != "bloom"',
    ),
]
