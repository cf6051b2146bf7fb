"""Every batch gets its causal mask, and a mask of rank 4 means what it does to transformers."""

import torch
from torch import Tensor

from hpex_hidet.gaudi._optimum.changes import Edit


def additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """optimum-habana expects ones and zeros, while transformers adds its masks to the scores."""
    is_of_ones_and_zeros = (mask == 1).any() & ((mask == 0) | (mask == 1)).all()
    hiding = torch.zeros_like(mask, dtype=dtype).masked_fill(mask == 0, torch.finfo(dtype).min)
    return torch.where(is_of_ones_and_zeros, hiding, mask.to(dtype).clamp(min=torch.finfo(dtype).min))


CHANGES = [
    # transformers no longer calls the hook that made Mixtral "eager". The other ways give no mask without padding.
    Edit("mixtral", 'self.config._attn_implementation == "sdpa"', "False"),
    Edit("mixtral", 'self.config._attn_implementation == "flash_attention_2"', "False"),
    Edit(
        "mixtral",
        "from transformers.modeling_attn_mask_utils import ("
        "_prepare_4d_causal_attention_mask, _prepare_4d_causal_attention_mask_for_sdpa,)",
        "from ...modeling_attn_mask_utils import "
        "_gaudi_prepare_4d_causal_attention_mask as _prepare_4d_causal_attention_mask",
    ),
    Edit(  # transformers makes no mask for an implementation that names none
        ".modeling_utils",
        'ALL_ATTENTION_FUNCTIONS.register("gaudi_fused_sdpa", gaudi_fused_sdpa_attention_forward)',
        '{}; transformers.AttentionMaskInterface.register("gaudi_fused_sdpa", transformers.masking_utils.eager_mask)',
    ),
    Edit(
        "deepseek_v3",
        "if attention_mask is not None: attention_mask = _gaudi_prepare_4d_causal_attention_mask(",
        "if True:\n            attention_mask = _gaudi_prepare_4d_causal_attention_mask(",
    ),
    Edit(
        ".modeling_attn_mask_utils",
        "inverted_mask = 1.0 - attention_mask attention_mask = inverted_mask.masked_fill("
        "inverted_mask.to(torch.bool), torch.finfo(inputs_embeds.dtype).min)",
        "attention_mask = _repairs.masks.additive(attention_mask, inputs_embeds.dtype)",
    ),
    Edit(
        "gpt2",
        "attention_mask.view(batch_size, -1) if attention_mask is not None else None if attention_mask is not None:",
        "attention_mask\n    if attention_mask is not None and attention_mask.dim() == 2:",
    ),
]
