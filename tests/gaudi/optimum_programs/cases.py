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
_TEXT = {**_SMALL, "vocab_size": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DENSE = {**_TEXT, "intermediate_size": 128}
_GROUPED = {**_DENSE, "num_key_value_heads": 1, "head_dim": 64}
# Unless its attention is "eager", optimum-habana's Mixtral drops the causal mask of a batch without padding.
_MIXTRAL = {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2, "attn_implementation": "eager"}
_QWEN_MOE = {**_GROUPED, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
_T5 = {"vocab_size": 128, "d_model": 128, "d_ff": 128, "num_layers": 2, "num_heads": 2}

TINY = {
    "llama": ("CausalLM", _GROUPED, _WORDS),
    "mistral": ("CausalLM", _GROUPED, _WORDS),
    "qwen2": ("CausalLM", _GROUPED, _WORDS),
    "qwen3": ("CausalLM", _GROUPED, _WORDS),
    "mixtral": ("CausalLM", _MIXTRAL, _WORDS),
    "qwen2_moe": ("CausalLM", {**_QWEN_MOE, "shared_expert_intermediate_size": 64}, _WORDS),
    "qwen3_moe": ("CausalLM", _QWEN_MOE, _WORDS),
    "gemma2": ("CausalLM", {**_GROUPED, "attn_logit_softcapping": None}, _WORDS),
    "starcoder2": ("CausalLM", _GROUPED, _WORDS),
    "phi": ("CausalLM", _DENSE, _WORDS),
    "gpt2": ("CausalLM", _TEXT, _WORDS),
    "gpt_neox": ("CausalLM", _DENSE, _WORDS),
    "gpt_bigcode": ("CausalLM", _TEXT, _WORDS),
    "falcon": ("CausalLM", _TEXT, _WORDS),
    "bert": ("MaskedLM", _DENSE, _WORDS),
    "t5": ("Seq2SeqLM", _T5, {**_WORDS, "decoder_input_ids": TOKENS}),
    "vit": ("ImageClassification", {**_SMALL, "intermediate_size": 128, "image_size": 32}, _PIXELS),
}
"""For each model type: its head, its configuration and its inputs."""


def tiny(kind):
    return _seeded(kind, *TINY[kind][:2])


def _seeded(kind, head, config):
    """A model whose random weights depend only on their names and shapes."""
    model = getattr(transformers, f"AutoModelFor{head}").from_config(transformers.AutoConfig.for_model(kind, **config))
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(model.named_parameters()):
        mean = 1.0 if parameter.dim() == 1 and name.endswith("weight") else 0.0  # a norm's gain
        torch.nn.init.normal_(parameter, mean, 0.1, generator)
    return model.eval()


def speech_step(device):
    """A wav2vec2's CTC loss, and the gradient of its head."""
    convolutions = {"conv_dim": (32, 32), "conv_stride": (5, 4), "conv_kernel": (10, 3), "num_conv_pos_embeddings": 16}
    model = _seeded("wav2vec2", "CTC", {**_DENSE, **convolutions, "ctc_loss_reduction": "mean"}).to(device)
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
