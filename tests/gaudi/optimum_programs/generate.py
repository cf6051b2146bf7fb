"""Greedy text from SmolLM2, in each of optimum-habana's ways."""

from unittest import mock

import cases
from common import adapt_transformers, counted_launches, report
from habana_frameworks.torch.hpu import wrap_in_hpu_graph

from hpex_hidet.hpu.graphs import _cache

FLASH = {"use_flash_attention": True}
WAYS = {
    "plain": {},
    "flash attention": FLASH,
    "graphs": {"hpu_graphs": True},
    "graphs, flash attention": {"hpu_graphs": True, **FLASH},
    "graphs, reused cache, causal flash attention": {
        "hpu_graphs": True,
        "reuse_cache": True,
        "trim_logits": True,
        "flash_attention_causal_mask": True,
        **FLASH,
    },
    "causal flash attention": {"flash_attention_causal_mask": True, **FLASH},
    "graphs for decoding only, buckets": {
        "hpu_graphs": True,
        "limit_hpu_graphs": True,
        "bucket_internal": True,
        "bucket_size": 4,
    },
}


def generate(options):
    model, tokenizer = cases.smollm2()
    model, texts = model.to("hpu"), []
    if options.get("hpu_graphs"):
        model = wrap_in_hpu_graph(model)
    with counted_launches() as launches, mock.patch.object(_cache, "RecordedCall", wraps=_cache.RecordedCall) as record:
        for prompts in (cases.PROMPTS, cases.PROMPTS[::-1]):  # the second batch replays the graphs of the first
            batch = tokenizer(prompts, return_tensors="pt", padding=True).to("hpu")
            if options.get("flash_attention_causal_mask"):
                options = {**options, "valid_sequence_lengths": batch["attention_mask"].sum(-1)}
            texts += cases.continuations(model, tokenizer, batch, lazy_mode=True, **options)
    return {"texts": texts, "launches": launches, "recordings": record.call_count}


adapt_transformers()
report({name: generate(options) for name, options in WAYS.items()})
