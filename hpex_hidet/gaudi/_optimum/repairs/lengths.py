"""`valid_sequence_lengths` agrees with the attention mask, or stands in for it.

The lengths cannot say where a prompt lies once static shapes or buckets have padded it on the right as well. So
attention goes by the mask, as `flash_attention.py` arranges.
"""

from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture
from hpex_hidet.gaudi._optimum.changes import Edit


def _check(lengths: Tensor, mask: Tensor) -> None:
    """A graph cannot read values, so there the mask has the last word."""
    if torch.compiler.is_compiling() or capture.is_under_way():
        return
    counts, given = mask.count_nonzero(-1).tolist(), lengths.flatten().tolist()
    if given != counts:
        raise ValueError(f"valid_sequence_lengths must count the tokens in attention_mask, {counts}, got {given}")


def _mask_of_prompt(mask: Tensor | None, lengths: Tensor, prompt: Tensor) -> Tensor:
    if mask is None:
        tokens = prompt.shape[1]
        mask = (torch.arange(tokens, 0, -1, device=prompt.device) <= lengths.to(prompt.device).view(-1, 1)).long()
    if mask.dim() == 2:
        _check(lengths, mask)
    return mask


def settle_for_generate(config: Any, prompt: Tensor, model_arguments: dict[str, Any]) -> bool:
    """Returns whether the lengths apply. If so, `model_arguments` now has a mask."""
    lengths = config.valid_sequence_lengths
    if lengths is None or not (config.use_flash_attention and config.flash_attention_causal_mask):
        return False
    model_arguments["attention_mask"] = _mask_of_prompt(model_arguments.get("attention_mask"), lengths, prompt)
    return True


def mask_for_forward(mask: Tensor | None, lengths: Tensor | None, inputs: Tensor, is_later_step: bool) -> Tensor | None:
    if lengths is None:
        return mask
    if not is_later_step:
        return _mask_of_prompt(mask, lengths, inputs)
    if mask is None:
        raise ValueError("valid_sequence_lengths describes only the prompt, so later steps need an attention_mask")
    return mask


CHANGES = [
    Edit(
        ".generation.utils",
        "self.generation_config.max_length = generation_config.max_length",
        "{}; kwargs_has_attention_mask |= "
        "_repairs.lengths.settle_for_generate(generation_config, inputs_tensor, model_kwargs)",
    ),
    Edit(  # otherwise each step looks like a new prompt, which has outgrown its lengths
        ".generation.utils",
        "if generation_config.valid_sequence_lengths is not None",
        "{} and (generation_config.static_shapes or generation_config.use_cache)",
    ),
    Edit(
        "llama qwen2 qwen2_moe qwen3 qwen3_moe deepseek_v2",
        "past_seen_tokens = 0",
        "{}; attention_mask = _repairs.lengths.mask_for_forward(attention_mask, "
        "valid_sequence_lengths if use_flash_attention and flash_attention_causal_mask else None, "
        "inputs_embeds, bool(past_key_values) or token_idx is not None)",
    ),
]
