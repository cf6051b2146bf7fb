"""`patch` finds modules by what they compute, in any family."""

import copy
import warnings

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from families import CAUSAL, TOKENS, AtenCalls, assert_trains_alike, patched_copy, tiny
from hpex_hidet.integrations.transformers import patch, report
from tiny_models import build, randomised

QUICK = "llama", "gemma2", "phi3", "gpt2", "gpt_oss"
WHOLE = *QUICK, "mistral", "qwen2", "qwen3", "qwen3_moe", "mixtral", "gemma3_text", "olmo2", "granite", "smollm3"
WHOLE = *WHOLE, "deepseek_v3", "gpt_neox"
SETTINGS = {
    "granite": {"logits_scaling": 4.0},
    "gemma2": {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
}
OURS_TO_COMPUTE = "softmax norm rsqrt silu gelu tanh sigmoid relu nll_loss attention"


def quick_or_slow(families, quick):
    return [family if family in quick else pytest.param(family, marks=pytest.mark.slow) for family in families]


@pytest.mark.parametrize("family", quick_or_slow(WHOLE, QUICK))
def test_a_named_family_is_replaced_whole(family):
    stock = tiny(family, **SETTINGS.get(family, {}))
    with warnings.catch_warnings(action="error"):
        model = patch(copy.deepcopy(stock))
    assert [entry for entry in report(model) if entry.why_left] == []
    assert_trains_alike(model, stock)
    with AtenCalls() as aten:
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    left = [(name, shape) for name, shape in aten.calls if any(word in name for word in OURS_TO_COMPUTE.split())]
    assert [(name, shape) for name, shape in left if shape[-1] not in (2, 4)] == []  # a router's, for 2 of 4 experts
    routers = sum(entry.op == "experts" for entry in report(model))
    assert sum(name in ("mm", "addmm", "_grouped_mm") for name, _ in aten.calls) == 3 * routers


@pytest.mark.slow
def test_every_causal_family_that_can_be_built_small():
    checked, wrong = 0, {}
    for family in CAUSAL:
        if stock := tiny(family):
            checked += 1
            try:
                assert_trains_alike(patched_copy(stock), stock)
            except Exception as error:
                wrong[family] = repr(error)[:200]
    print(f"{checked} of {len(CAUSAL)} families were checked")
    assert not wrong and checked > 0.8 * len(CAUSAL)


def other_models():
    sizes = {"vocab_size": 104, "d_model": 64, "pad_token_id": 0, "decoder_start_token_id": 1}
    small = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    t5 = transformers.T5Config(**sizes, d_kv=16, d_ff=32, num_layers=1, num_heads=4, feed_forward_proj="gated-gelu")
    layers = {
        f"{part}_{name}": size
        for part in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 4), ("ffn_dim", 32)]
    }
    whisper = transformers.WhisperConfig(**sizes, **layers, num_mel_bins=8, max_source_positions=10)
    vision = {"model_type": "clip_vision_model", **small, "image_size": 8, "patch_size": 4}
    llava = transformers.LlavaConfig(
        text_config={"model_type": "llama", "vocab_size": 104, **small},
        vision_config=vision,
        image_token_index=2,
        vision_feature_layer=-1,
    )
    noise = torch.randn(2, 480, generator=torch.Generator().manual_seed(0))
    with_image = {
        "input_ids": TOKENS.index_fill(1, torch.arange(4), 2),
        "pixel_values": noise[:, :192].view(2, 3, 8, 8),
    }
    return {
        "bert": (transformers.BertForMaskedLM, transformers.BertConfig(vocab_size=104, **small), {"input_ids": TOKENS}),
        "t5": (transformers.T5ForConditionalGeneration, t5, {"input_ids": TOKENS}),
        "whisper": (
            transformers.WhisperForConditionalGeneration,
            whisper,
            {"input_features": noise[:, :160].view(2, 8, 20)},
        ),
        "llava": (transformers.LlavaForConditionalGeneration, llava, with_image),
    }


@pytest.mark.parametrize("name", quick_or_slow(["bert", "t5", "whisper", "llava"], ["bert"]))
def test_encoders_and_models_of_other_kinds(name):
    def step(model):
        with AtenCalls() as aten:
            output = model(**inputs, labels=TOKENS)
            output.loss.backward()
        grads = torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])
        return {name for name, _ in aten.calls}, (output.loss, output.logits, grads)

    kind, config, inputs = other_models()[name]
    stock = randomised(kind(config))
    (calls, ours), (_, theirs) = step(patch(copy.deepcopy(stock))), step(stock)
    for found, expected in zip(ours, theirs, strict=True):
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()
    assert [name for name in calls if any(word in name for word in ("softmax", "norm", "rsqrt", "attention"))] == []


class Written(nn.Module):
    def __init__(self, formula, has_weight=True):
        super().__init__()
        self.formula, self.tiny = formula, 1e-5
        self.gain = nn.Parameter(torch.rand(64) + 0.5) if has_weight else None

    def forward(self, x):
        return self.formula(x, self.gain, self.tiny)


def mean_square(x):
    return x.square().mean(-1, keepdim=True)


FORMULAS = {
    "a quotient": (lambda x, w, eps: w * x / (mean_square(x) + eps).sqrt(), "rms_norm"),
    "a length": (lambda x, w, eps: x * (x.norm(dim=-1, keepdim=True) ** 2 / 64 + eps) ** -0.5 * (1 + w), "rms_norm"),
    "centred": (lambda x, w, eps: w * F.layer_norm(x, (64,), eps=1e-6), "layer_norm"),
    "eps outside the root": (lambda x, w, eps: w * x / (mean_square(x).sqrt() + eps), None),
    "another eps": (lambda x, w, eps: w * x / (mean_square(x) + 3e-6).sqrt(), None),
    "unbiased": (lambda x, w, eps: w * (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + eps).sqrt(), None),
    "clamped": (lambda x, w, eps: w * x.clamp(-99, 99) / (mean_square(x) + eps).sqrt(), None),
    "another axis": (lambda x, w, eps: w * x / (x.square().mean(1, True) + eps).sqrt(), None),
    "another gradient": (lambda x, w, eps: w * x / (mean_square(x) + eps).sqrt().detach(), None),
    "a frozen gain": (lambda x, w, eps: w.detach() * x / (mean_square(x) + eps).sqrt(), None),
}
ACTIVATIONS = {
    "by hand": (lambda x, *_: x / (1 + (-x).exp().clamp(max=1e30)), "silu"),
    "erf": (lambda x, *_: x * (1 + torch.erf(x / 2**0.5)) / 2, "gelu"),
    "a near miss": (lambda x, *_: x * torch.sigmoid(1.7 * x), None),
    "clipped": (lambda x, *_: F.gelu(x).clamp(max=10), None),
    "in place": (lambda x, *_: x.relu_(), None),
    "straight through": (lambda x, *_: x + (x.relu() - x).detach(), None),
}


@pytest.mark.parametrize("name", [*FORMULAS, *ACTIVATIONS])
def test_a_module_is_judged_by_its_maths_and_a_near_miss_is_left(name):
    formula, expected = (FORMULAS | ACTIVATIONS)[name]
    stock = build("llama")
    stock.model.layers[0].mlp.up_proj = nn.Sequential(
        nn.Linear(64, 64), Written(formula, name in FORMULAS), nn.Linear(64, 32)
    )
    model = patched_copy(stock)
    assert [entry.op for entry in report(model) if entry.kind == "Written"] == [expected] * bool(expected)
    assert_trains_alike(model, stock)


def test_a_later_change_of_a_norms_epsilon_or_a_hook_on_the_activation_counts():
    stock, seen = build("llama"), []
    model = patched_copy(stock)
    for each in (model, stock):
        each.model.norm.variance_epsilon = 0.5
        each.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, inputs, y: seen.append(y) or 2 * y)
    assert_trains_alike(model, stock)
    torch.testing.assert_close(seen[0], seen[1])


def saved_bytes(model):
    saved, weights = {}, {parameter.data_ptr() for parameter in model.parameters()}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss = model(tokens := TOKENS.repeat(4, 1), labels=tokens, use_cache=False).loss
    assert loss.requires_grad
    return sum(size for address, size in saved.items() if address not in weights)


def test_a_layer_keeps_neither_its_norms_results_nor_its_gates_product():
    one, two = (saved_bytes(patched_copy(tiny("llama", "sdpa", num_hidden_layers=n))) for n in (1, 2))
    for_each_token = {"norms' inputs": 128, "q, k and v": 128, "attention's result": 64, "gate and up": 64}
    for_each_token["two statistics for each head"] = 8
    assert two - one == 4 * 8 * 40 * sum(for_each_token.values())


@given(st.sets(st.integers(0, 20), min_size=1, max_size=20), st.booleans())
def test_any_choice_of_frozen_weights_gets_the_stock_gradients(trained, is_tied):
    stock = build("llama", tie_word_embeddings=is_tied)
    parameters = list(stock.requires_grad_(False).parameters())
    for number in trained:
        parameters[number % len(parameters)].requires_grad_()
    assert_trains_alike(patched_copy(stock), stock)
