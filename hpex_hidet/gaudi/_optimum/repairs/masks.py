"""Every batch gets its causal mask, and a mask of rank 4 means what it does to transformers."""

import torch
from torch import Tensor

from hpex_hidet.gaudi._optimum.changes import Edit


def hidden_by(mask: Tensor) -> Tensor:
    """optimum-habana expects ones and zeros. transformers' masks are added to the scores, and hold nothing positive."""
    return torch.where(mask.amax() > 0, mask != 1, mask != 0)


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
        "inverted_mask = 1.0 - attention_mask",
        "inverted_mask = _repairs.masks.hidden_by(attention_mask).to(inputs_embeds.dtype)",
    ),
    Edit(
        "gpt2",
        "attention_mask.view(batch_size, -1) if attention_mask is not None else None if attention_mask is not None:",
        "attention_mask\n    if attention_mask is not None and attention_mask.dim() == 2:",
    ),
]
