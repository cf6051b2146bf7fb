"""The losses of a few `GaudiTrainer` steps, on one rank or several.

Each step takes the whole data set, so neither its order nor its split among ranks changes the result.
"""

import os

import cases
import torch
from common import adapt_transformers, counted_launches, report

RANKS = int(os.environ.get("WORLD_SIZE", 1))


def train(model, tokens, flash=True, resume=None, **options):
    from optimum.habana import GaudiConfig, GaudiTrainer, GaudiTrainingArguments

    usual = {
        "output_dir": "checkpoints",
        "use_habana": True,
        "use_lazy_mode": True,
        "max_steps": cases.STEPS,
        "learning_rate": cases.LEARNING_RATE,
        "adam_epsilon": cases.EPSILON,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": len(tokens) // RANKS // options.get("gradient_accumulation_steps", 1),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    model.generation_config.use_flash_attention, model.config.use_cache = flash, False
    trainer = GaudiTrainer(
        model=model,
        gaudi_config=GaudiConfig(use_fused_adam=True, use_fused_clip_norm=True),
        args=GaudiTrainingArguments(**usual | options),
        train_dataset=[{"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row} for row in tokens],
    )
    with counted_launches() as launches:
        trainer.train(resume_from_checkpoint=resume)
    return {"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], "launches": launches}


def tiny(**options):
    return train(cases.tiny("llama"), cases.TOKENS, **options)


def smollm2():
    model, tokenizer = cases.smollm2()
    tokens = tokenizer("Our lighthouse keeper stores marmalade in the third drawer.", return_tensors="pt").input_ids
    return train(model, tokens, learning_rate=1e-4, adam_epsilon=1e-6, max_steps=3)


if __name__ == "__main__":
    adapt_transformers()
    findings = {"plain": tiny(flash=False), "flash attention": tiny(save_strategy="steps", save_steps=2)}
    if RANKS == 1:
        findings |= {
            "resumed": tiny(resume="checkpoints/checkpoint-2"),
            "graphs": tiny(use_hpu_graphs_for_training=True),
            "accumulation": tiny(gradient_accumulation_steps=2),
            "checkpointing": tiny(gradient_checkpointing=True),
            "bfloat16": tiny(bf16=True, gradient_checkpointing=True),
            "SmolLM2": smollm2(),
        }
    if os.environ.get("RANK", "0") == "0":
        report(findings)
