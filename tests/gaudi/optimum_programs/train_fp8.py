"""`GaudiTrainer` with `fp8=True`, which converts the model to the Transformer Engine's layers."""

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
    scales = [layer.fp8_meta[entry].scale.tolist() for layer in layers for entry in ("scaling_fwd", "scaling_bwd")]
    return findings | {"steps": [layer.run_cnt for layer in layers], "scales": scales}


adapt_transformers()
report(
    {
        "plain": in_fp8(save_strategy="steps", save_steps=2),
        "checkpointing": in_fp8(gradient_checkpointing=True),
        "resumed": in_fp8(resume="checkpoints/checkpoint-2"),
        "graphs": in_fp8(use_hpu_graphs_for_training=True),
        "attention": in_fp8(attention=True),
    }
)
