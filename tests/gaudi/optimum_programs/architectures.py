"""The logits of optimum-habana's version of each tiny model. This program turns Gaudi mode on by itself."""

import cases
import torch
from common import adapt_transformers, counted_launches, report

from hpex_hidet import gaudi

WITH_FLASH_ATTENTION = "llama", "mistral", "qwen2", "qwen3", "gemma2", "starcoder2", "gpt_bigcode", "falcon"


@torch.no_grad()
def run(kind, inputs):
    options = {"use_flash_attention": True} if kind in WITH_FLASH_ATTENTION else {}
    model, inputs = cases.tiny(kind).to("hpu"), {name: tensor.to("hpu") for name, tensor in inputs.items()}
    with counted_launches() as launches:
        return {"logits": model(**inputs, **options).logits.cpu(), "launches": launches}


gaudi.enable()
adapt_transformers()
report({kind: run(kind, inputs) for kind, (_, _, inputs) in cases.TINY.items()})
