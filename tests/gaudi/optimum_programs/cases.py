"""The models and inputs that `stock.py` gives to transformers, and the other programs to optimum-habana."""

import torch
import transformers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["The capital of France is", "Once upon a time, in a small village, there"]
NEW_TOKENS = 5
STEPS, LEARNING_RATE = 4, 1e-3
EPSILON = 1e-12  # negligible, as Gaudi's AdamW adds it before the bias correction and torch's after

_generator = torch.Generator().manual_seed(0)
TOKENS = torch.randint(3, 128, (4, 16), generator=_generator)
_WORDS = {"input_ids": TOKENS, "attention_mask": torch.ones_like(TOKENS)}
_PIXELS = {"pixel_values": torch.randn(2, 3, 32, 32, generator=_generator)}

_SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**_SMALL, "vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
DENSE = {**TEXT, "intermediate_size": 128}
GROUPED = {**DENSE, "num_key_value_heads": 1, "head_dim": 64}
MIXTRAL = {**GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN_MOE = {**GROUPED, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_T5 = {"vocab_size": 128, "d_model": 128, "d_ff": 128, "num_layers": 2, "num_heads": 2}

TINY = {
    "llama": ("CausalLM", GROUPED, _WORDS),
    "mistral": ("CausalLM", GROUPED, _WORDS),
    "qwen2": ("CausalLM", GROUPED, _WORDS),
    "qwen3": ("CausalLM", GROUPED, _WORDS),
    "mixtral": ("CausalLM", MIXTRAL, _WORDS),
    "qwen2_moe": ("CausalLM", {**QWEN_MOE, "shared_expert_intermediate_size": 64}, _WORDS),
    "qwen3_moe": ("CausalLM", QWEN_MOE, _WORDS),
    "gemma2": ("CausalLM", {**GROUPED, "attn_logit_softcapping": None}, _WORDS),
    "starcoder2": ("CausalLM", GROUPED, _WORDS),
    "phi": ("CausalLM", DENSE, _WORDS),
    "gpt2": ("CausalLM", TEXT, _WORDS),
    "gpt_neox": ("CausalLM", DENSE, _WORDS),
    "gpt_bigcode": ("CausalLM", TEXT, _WORDS),
    "falcon": ("CausalLM", TEXT, _WORDS),
    "bert": ("MaskedLM", DENSE, _WORDS),
    "albert": ("MaskedLM", DENSE, _WORDS),
    "xlm-roberta": ("MaskedLM", DENSE, _WORDS),
    "t5": ("Seq2SeqLM", _T5, {**_WORDS, "decoder_input_ids": TOKENS}),
    "vit": ("ImageClassification", {**_SMALL, "intermediate_size": 128, "image_size": 32}, _PIXELS),
}
"""For each model type: its head, its configuration and its inputs."""


def tiny(kind):
    return seeded(kind, *TINY[kind][:2])


def seeded(kind, head, config):
    """A model whose random weights depend only on their names and shapes."""
    model = getattr(transformers, f"AutoModelFor{head}").from_config(transformers.AutoConfig.for_model(kind, **config))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        if name.endswith("e_score_correction_bias"):  # a buffer in transformers' DeepSeek, and 0
            torch.nn.init.zeros_(parameter)
            continue
        mean = 1.0 if parameter.dim() == 1 and name.endswith("weight") else 0.0  # a norm's gain
        torch.nn.init.normal_(parameter, mean, 0.1, generator)
    return model.eval()


def speech_step(device):
    """A wav2vec2's CTC loss, and the gradient of its head."""
    convolutions = {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
    model = seeded("wav2vec2", "CTC", {**DENSE, **convolutions, "ctc_loss_reduction": "mean"}).to(device)
    audio, labels = torch.randn(4, 800, generator=torch.Generator().manual_seed(0)), TOKENS.clone()
    labels[1, 9:] = -100
    loss = model(audio.to(device), labels=labels.to(device)).loss
    loss.backward()
    return loss.detach().cpu(), model.lm_head.weight.grad.cpu()


def smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, torch_dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(SMOLLM2, padding_side="left")


def continuations(model, tokenizer, batch, **options):
    tokens = model.generate(**batch, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
    start = batch["input_ids"].shape[1]
    return tokenizer.batch_decode(tokens[:, start : start + NEW_TOKENS])
