"""`GaudiTrainer` with `fp8=True`, which converts the model to the Transformer Engine's layers."""

from pathlib import Path

import cases
from common import adapt_transformers, report
from train import train


def in_fp8(attention=False, **options):
    import intel_transformer_engine as te

    model = cases.tiny("llama")
    for layer in model.model.layers:
        layer.self_attn.fused_scaled_dot_product_attention.flash_attention_fp8 = attention
    findings = train(model, cases.TOKENS, fp8=True, **options)
    layers = [module for module in model.modules() if isinstance(module, te.Linear | te.FusedAttention)]
    entries = [layer.fp8_meta[entry] for layer in layers for entry in ("scaling_fwd", "scaling_bwd")]
    return findings | {
        "steps": [layer.run_cnt for layer in layers],
        "scales": [entry.scale.tolist() for entry in entries],
        "histories": [entry.amax_history.tolist() for entry in entries],
    }


def interrupted():
    """optimum-habana's recipe first updates its scales after 16 steps, and again after 32."""
    options = {"max_steps": 36, "output_dir": "long"}
    whole = in_fp8(**options, save_strategy="steps", save_steps=20)
    resumed = in_fp8(**options, resume="long/checkpoint-20")
    Path("long/checkpoint-20/fp8_state_0.pth").unlink()
    return {"whole": whole, "resumed": resumed, "from the model's file": in_fp8(**options, resume="long/checkpoint-20")}


adapt_transformers()
report(
    {
        "plain": in_fp8(save_strategy="steps", save_steps=2),
        "checkpointing": in_fp8(gradient_checkpointing=True),
        "resumed": in_fp8(resume="checkpoints/checkpoint-2"),
        "graphs": in_fp8(use_hpu_graphs_for_training=True),
        "attention": in_fp8(attention=True),
        "interrupted": interrupted(),
    }
)
