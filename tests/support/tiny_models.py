"""Small models of transformers with random weights."""

import copy

import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 64,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
TOKENS = torch.randint(1, 64, (2, 12), generator=torch.Generator().manual_seed(0))


def randomised(model):
    """Weights large enough that a query prefers some keys, and norms whose weights are not all 1."""
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(float(parameter.dim() == 1), 0.15, generator=generator)
    return model.eval()


def build(family, attention="sdpa", kind=transformers.AutoModelForCausalLM, sizes=SIZES, **settings):
    config = transformers.AutoConfig.for_model(family, **sizes, **settings)
    return randomised(kind.from_config(config, attn_implementation=attention))


def left_padded(tokens):
    mask = torch.ones_like(tokens)
    mask[1:2, :3] = 0
    return mask


def assert_as_accurate(model, stock, call):
    """Against the stock model in float64, ours may err twice as much as the stock model does, plus a rounding."""
    exact = call(copy.deepcopy(stock).double())
    floor = torch.finfo(torch.float32).eps * exact.abs().max()
    assert (call(model) - exact).abs().max() <= 2 * (call(stock) - exact).abs().max() + floor
