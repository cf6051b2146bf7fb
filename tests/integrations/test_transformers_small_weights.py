"""`patch(model, weights=...)`, against the stock model with the same rounded weights."""

import copy
import gc
import io
import json
import pickle
import re
import runpy
import shutil
import sys
import warnings
import weakref
from pathlib import Path

import peft
import pytest
import torch
import transformers
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

import families
from families import AtenCalls
from graphs import Runs
from helpers import quick_first, recorded, run_python
from hpex_hidet import functional, hpu
from hpex_hidet._runtime import events
from hpex_hidet.integrations.transformers import patch, report, unpatch
from places import ROOT
from tiny_models import TOKENS, build, randomised

STORED = ROOT / "tests" / "stored" / "small_weights_1"
tiny = torch.enable_grad()(families.tiny)  # it tries a training step


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def stock():
    return build("llama", tie_word_embeddings=True)


def small_copy(model, weights="int4"):
    return patch(copy.deepcopy(model), weights=weights)


def rounded_copy(model, weights="int4"):
    model = copy.deepcopy(model)
    layers = {id(m.weight): m for m in model.modules() if isinstance(m, nn.Linear | Conv1D)}
    for layer in layers.values():
        matrix = layer.weight.mT if isinstance(layer, Conv1D) else layer.weight
        matrix.copy_(functional.dequantize_weight(functional.quantize_weight(matrix, int(weights[3]))))
    return model


def logits(model):
    return model(input_ids=TOKENS, **{"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}).logits


def assert_close(found, expected):
    assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def small_names(model):
    return {entry.name for entry in report(model) if entry.op.endswith(" weights") and not entry.why_left}


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=32, num_layers=1, num_heads=4)
    return randomised(transformers.T5ForConditionalGeneration(config))


def bert():
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
    return randomised(transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=70, **sizes)))


MODELS = {
    "llama": lambda: build("llama", tie_word_embeddings=True),
    "gpt2": lambda: tiny("gpt2"),
    "t5": t5,
    "bert": bert,
    "untied": lambda: build("qwen2"),
    "scaled embedding": lambda: tiny("gemma3_text"),
}


@pytest.mark.parametrize(
    ("name", "weights"), quick_first([("gpt2", "int8"), *((name, "int4") for name in MODELS)], count=2)
)
def test_every_layer_runs_our_kernel_and_saves_and_loads(name, weights, tmp_path):
    stock = MODELS[name]()
    with warnings.catch_warnings(action="error"):
        model = small_copy(stock, weights)
    with recorded(events.Launched) as launches, AtenCalls() as aten:
        found = logits(model)
    assert_close(found, logits(rounded_copy(stock, weights)))
    kernels = [launch.build.kernel.family for launch in launches]
    assert kernels.count("quantized_linear") == sum(isinstance(m, nn.Linear | Conv1D) for m in model.modules())
    assert "gemm" not in kernels and not {"mm", "addmm"} & {name for name, _ in aten.calls}

    model.save_pretrained(tmp_path)
    loaded, notes = type(stock).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(notes.values()) and report(loaded) == report(model)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert_close(logits(loaded), found)
    assert loaded.get_memory_footprint() == model.get_memory_footprint()


def test_generates_on_each_backend(stock, make):
    stock, tokens = stock.to(make.device), make.integers(1, 5, below=64)
    expected = rounded_copy(stock).generate(tokens, max_new_tokens=4)
    with torch.inference_mode():
        assert torch.equal(small_copy(stock).generate(tokens, max_new_tokens=4), expected)


def test_the_wide_weights_are_freed(stock):
    patch(stock).generate(TOKENS[:1], max_new_tokens=12)  # which leaves a graph
    wide = [weakref.ref(p.untyped_storage()) for p in stock.parameters() if p.dim() == 2]
    count, before = stock.num_parameters(), stock.get_memory_footprint()
    patch(stock, weights="int4")
    gc.collect()
    assert [ref() for ref in wide] == [None] * len(wide)
    assert stock.lm_head.weight is stock.model.embed_tokens.weight
    assert stock.num_parameters() == count and 4.5 / 32 < stock.get_memory_footprint() / before < 5 / 32


def test_a_loaded_model_lets_go_of_its_file(stock, tmp_path):
    stock.save_pretrained(tmp_path)
    model = patch(AutoModelForCausalLM.from_pretrained(tmp_path), weights="int8")
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text() and model.model.norm.weight.requires_grad


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_models_own_code_may_read_a_weight(stock, mode):
    weight, expected = (m(stock).model.layers[0].mlp.up_proj.weight for m in (small_copy, rounded_copy))
    x = torch.randn(3, 64, generator=torch.Generator().manual_seed(0))
    assert isinstance(weight, nn.Parameter) and (weight.shape, weight.dtype) == (expected.shape, expected.dtype)
    with mode():
        for read in (
            lambda w: nn.functional.linear(x, w),
            lambda w: x @ w.T,
            lambda w: w[3:5],
            lambda w: w.data.clone().mul_(2),
            lambda w: w.double().norm(dim=1),
            lambda w: w.to(torch.bfloat16) + 0,
            lambda w: torch.cat([w, w]),
            lambda w: torch.tensor(w.tolist()),
            lambda w: torch.from_numpy(w.detach().cpu().numpy()),
        ):
            assert_close(read(weight), read(expected))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.lm_head.weight.mul_(2),
        lambda model: model.lm_head.weight.data.copy_(torch.ones(64, 64)),
        lambda model: model.lm_head.weight.data.__setitem__(3, 0),
        lambda model: setattr(model.lm_head.weight, "data", torch.ones(64, 64)),
        lambda model: torch._foreach_mul_([model.lm_head.weight], 2),
        lambda model: model.resize_token_embeddings(70, mean_resizing=False),
    ],
)
def test_a_weight_cannot_be_changed(stock, change):
    expected = logits(model := small_copy(stock))
    with pytest.raises(RuntimeError, match=r"small weights cannot be .* changed"):
        change(model)
    assert torch.equal(logits(model), expected)


def test_training_is_refused_and_evaluation_needs_no_no_grad(stock):
    model, expected = small_copy(stock), rounded_copy(stock)(TOKENS, labels=TOKENS).loss
    with torch.enable_grad():
        assert_close(loss := model(TOKENS, labels=TOKENS).loss, expected)
        with pytest.raises(RuntimeError, match="small weights are for inference and cannot be trained"):
            loss.backward()


@pytest.mark.parametrize("is_adapted_first", [False, True])
def test_adapters_stay_wide_and_train(stock, is_adapted_first):
    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        )

    def gradients(model):
        with torch.enable_grad():
            model(TOKENS, labels=TOKENS).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    expected = gradients(adapted(rounded_copy(stock)))
    model = small_copy(adapted(stock)) if is_adapted_first else adapted(small_copy(stock))
    assert_close(gradients(model), expected)
    assert len(small_names(model)) == 16 and not any("lora" in name for name in small_names(model))
    with pytest.raises(RuntimeError, match=r"small weights cannot be .* merged into"):
        model.merge_and_unload()


def test_casting_keeps_the_codes(stock):
    model = small_copy(stock)
    codes = model.state_dict()["lm_head.weight"]
    model.generate(TOKENS[:1], max_new_tokens=12)  # whose graph must not stand in the way
    found, expected = logits(model.to(torch.bfloat16)), logits(small_copy(stock))
    assert found.dtype is model.dtype is torch.bfloat16 and (found - expected).norm() < 0.05 * expected.norm()
    assert torch.equal(model.float().cpu().share_memory().state_dict()["lm_head.weight"], codes)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    with torch.autocast("cpu", torch.bfloat16):
        assert logits(model).dtype is torch.bfloat16
    assert model.to("meta").state_dict()["lm_head.weight"].is_meta


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_small_tied_and_independent(stock, duplicate):
    twin = duplicate(model := small_copy(stock))
    assert report(twin) == report(model) and twin.lm_head.weight is twin.model.embed_tokens.weight
    expected = logits(model)
    model.load_state_dict({name: 2 * tensor for name, tensor in stock.state_dict().items()})
    assert torch.equal(logits(twin), expected) and not torch.equal(logits(model), expected)
    assert twin.state_dict()["lm_head.weight"].dtype is torch.uint8


def test_patching_again(stock):
    expected = logits(model := small_copy(stock))
    assert torch.equal(logits(patch(patch(model), weights="int4")), expected)
    assert torch.equal(logits(patch(patch(stock), weights="int4")), expected)
    with pytest.raises(ValueError, match=r"weights must be 'int4' or None .* got 'int8'"):
        patch(model, weights="int8")


def test_unpatch_gives_a_stock_model_with_the_rounded_weights(stock):
    model, expected = unpatch(small_copy(stock)), rounded_copy(stock)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert model.config.to_dict() == expected.config.to_dict()
    assert model.lm_head.weight is model.model.embed_tokens.weight and model.lm_head.weight.requires_grad
    assert b"hpex_hidet" not in pickle.dumps(model)


def test_a_model_with_one_small_part_saves_and_loads(stock, tmp_path):
    patch(stock.model, weights="int4")
    patch(stock).save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert len(small_names(loaded)) == 14 and torch.equal(logits(loaded), logits(stock))


def test_untied_embeddings_can_be_resized():
    stock = build("llama")
    model, expected = small_copy(stock), rounded_copy(stock)
    for each in (model, expected):
        each.resize_token_embeddings(70, mean_resizing=False)
    assert_close(logits(model)[..., :64], logits(expected)[..., :64])
    assert "lm_head" not in small_names(model) and "lm_head" in small_names(patch(model, weights="int4"))


def test_a_model_with_the_same_config_is_left_alone(stock):
    other = type(stock)(stock.config)
    patch(stock, weights="int8")
    assert not hasattr(other.config, "quantization_config") and stock.config is stock.model.config


@pytest.mark.parametrize("weights", ["int2", "INT8", "", 8, torch.int8, ["int8"]])
def test_other_widths_are_refused(stock, weights):
    with pytest.raises(ValueError, match="weights must be 'int8', 'int4' or None, got"):
        patch(stock, weights=weights)
    assert all(entry.why_left for entry in report(stock))


@pytest.mark.parametrize("note", [{"quant_method": "fp8"}, transformers.FineGrainedFP8Config()], ids=["dict", "config"])
def test_a_model_of_another_quantizer_is_refused(stock, note):
    stock.config.quantization_config = note
    with pytest.raises(ValueError, match="weights must be None for a model that is quantized with fp8, got 'int8'"):
        patch(stock, weights="int8")
    assert unpatch(patch(stock)).config.quantization_config is note


def test_an_error_changes_nothing(stock):
    stock.model.layers[1].mlp.down_proj.weight[3, 5] = torch.nan
    before = [(type(m), dict(vars(m)), [*map(id, m.parameters())]) for m in stock.modules()]
    with pytest.raises(ValueError, match=r"model.layers.1.mlp.down_proj.weight must be finite"):
        patch(stock, weights="int8")
    assert before == [(type(m), dict(vars(m)), [*map(id, m.parameters())]) for m in stock.modules()]


def test_what_stays_wide_is_named(tmp_path):
    stock = tiny("mixtral")
    stock.lm_head.forward = lambda x, forward=stock.lm_head.forward: forward(x)
    with pytest.warns(UserWarning, match="left wide weights in Linear, MixtralExperts"):
        model = patch(stock, weights="int8")
    left = {entry.name: entry.why_left for entry in report(model) if entry.op == "int8 weights" and entry.why_left}
    assert left.keys() == {"lm_head", "model.layers.0.mlp.experts", "model.layers.1.mlp.experts"}
    assert left["lm_head"] == "its weights are wide: its forward was replaced"
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path)
    assert small_names(loaded) == small_names(model)
    assert_close(logits(loaded), logits(model))


def test_a_step_replays_as_a_graph(stock):
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.model, self.runs = small_copy(stock), Runs()

        def forward(self, tokens):
            self.runs.count += 1
            return self.model(tokens, use_cache=False).logits

    step, eager = hpu.wrap_in_hpu_graph(Step().eval()), small_copy(stock)
    with warnings.catch_warnings(action="error"):
        for place in range(8):
            tokens = TOKENS[:, place, None].clone()
            assert torch.equal(step(tokens), eager(tokens).logits)
        assert step.runs.count <= 3
        for model in (step.model, eager):
            model.load_state_dict({name: 2 * tensor for name, tensor in stock.state_dict().items()})
        assert torch.equal(step(tokens), eager(tokens).logits)


@pytest.mark.slow
def test_compiles_whole(stock):
    model = small_copy(stock)
    assert_close(torch.compile(model, fullgraph=True, backend="aot_eager")(TOKENS).logits, logits(model))
    keys = {m.lm_head.weight._stable_hash_for_caching() for m in (model, small_copy(stock), small_copy(stock, "int8"))}
    assert len(keys) == 2  # the compiler's cache tells the widths apart


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_is_plain_and_loads_into_a_model_of_its_width(stock, assign):
    model, other = small_copy(stock), small_copy(type(stock)(stock.config).eval())
    torch.save(state := model.state_dict(), file := io.BytesIO())
    assert state.keys() == stock.state_dict().keys() and state["lm_head.weight"] is state["model.embed_tokens.weight"]
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True), assign=assign)
    assert torch.equal(logits(other), logits(model))
    with pytest.raises(RuntimeError, match="size mismatch"):
        stock.load_state_dict(state)
    with pytest.raises(ValueError, match=r"embed_tokens.weight must be int8, as the model's is, got int4"):
        small_copy(stock, "int8").load_state_dict(state)
    state._metadata["model.embed_tokens"]["small_weights_version"] = 2
    with pytest.raises(ValueError, match="saved in version 2 of their format"):
        other.load_state_dict(state)


def test_a_wide_weight_that_cannot_be_rounded_is_named(stock):
    model = small_copy(stock)
    stock.model.layers[1].mlp.up_proj.weight[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"^model.layers.1.mlp.up_proj.weight must be finite"):
        model.load_state_dict(stock.state_dict())


def test_loading_makes_no_wide_weight(stock, tmp_path):
    small_copy(stock).save_pretrained(tmp_path)
    made = []

    class Watch(AtenCalls):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **(kwargs or {}))
            if type(result) is torch.Tensor and result.is_floating_point() and not result.is_meta:
                made.append(tuple(result.shape))
            return result

    with Watch():
        model = transformers.AutoModel.from_pretrained(tmp_path, dtype=torch.bfloat16)
    assert made and not {(64, 64), (32, 64), (64, 32)} & {*made}
    assert {p.dtype for p in model.parameters()} == {torch.bfloat16} and "embed_tokens" in small_names(model)


def test_layers_that_a_model_keeps_in_float32_load_so(tmp_path):
    small_copy(t5()).save_pretrained(tmp_path)
    model = transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16)
    mlp = model.encoder.block[0].layer[1].DenseReluDense
    assert (mlp.wi.weight.dtype, mlp.wo.weight.dtype) == (torch.float16, torch.float32)


def test_loading_refuses_to_offload(tmp_path):
    with pytest.raises(ValueError, match="device_map may not offload a model with small weights"):
        AutoModelForCausalLM.from_pretrained(STORED, device_map={"": "disk"}, offload_folder=tmp_path)


def test_version_1_opens():
    model, expected = AutoModelForCausalLM.from_pretrained(STORED), json.loads((STORED / "logits.json").read_text())
    assert_close(model(torch.tensor([[1, 7, 19]])).logits[0, -1], torch.tensor(expected))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"quantization_config": {"quant_method": "hpex_hidet", "version": 2}}, "version 2 .* reads version 1"),
        (
            {"intermediate_size": 48},
            r"gate_proj.weight must have shape \[48, 2, 34\] or \[48, 2, 18\], got \[8, 2, 18\]",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(change, message, tmp_path):
    config = shutil.copytree(STORED, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        AutoModelForCausalLM.from_pretrained(config.parent)


@pytest.mark.slow
def test_transformers_alone_refuses_the_checkpoint():
    result = run_python(f"import transformers as t; t.AutoModelForCausalLM.from_pretrained('{STORED}')", check=False)
    assert result.returncode and "hpex_hidet" in result.stderr and "mismatch" in result.stderr


@pytest.mark.slow
def test_smollm2_is_as_accurate_as_with_plain_rounding(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["perplexity.py", "--windows", "4"])
    runpy.run_path(str(ROOT / "examples" / "perplexity.py"), run_name="__main__")
    wide, int8, _, int4, plain, _ = map(float, re.findall(r"perplexity ([\d.]+)", capsys.readouterr().out))
    assert int8 < 1.01 * wide < int4 < plain
