"""`patch` and `unpatch`, on tiny models with random weights."""

import copy
import functools
import io
import json
import warnings

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from helpers import recorded, run_python
from hpex_hidet._runtime import events
from hpex_hidet.integrations.transformers import patch, report, unpatch
from places import ROOT
from tiny_models import SIZES, assert_as_accurate, build, left_padded, randomised

FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    "qwen3": {},
}
ALL_KERNELS = {"rms_norm", "rope", "attention", "gemm", "activation"}
TOKENS = torch.randint(64, (2, 9), generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def llama():
    return build("llama")


def kernels_run_by(model):
    with recorded(events.Launched) as launches:
        model(TOKENS)
    return {launch.build.kernel.family for launch in launches}


def snapshot(model):
    return [(type(module), dict(vars(module))) for module in model.modules()]


def patched_copy(model):
    return patch(copy.deepcopy(model))


def wrap_like_accelerate(module):
    module._old_forward = module.forward
    module.forward = functools.update_wrapper(functools.partial(_count_and_call, module), module._old_forward)


def _count_and_call(module, *args, **kwargs):
    module.calls = getattr(module, "calls", 0) + 1
    return module._old_forward(*args, **kwargs)


def hide_forward(module):
    forward = module.forward
    module.forward = lambda *args, **kwargs: forward(*args, **kwargs)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_step_of_a_layer_is_one_launch(family):
    stock = build(family, **FAMILIES[family])
    with warnings.catch_warnings(action="error"):
        model = patched_copy(stock)
    with recorded(events.Launched) as launches:
        assert_as_accurate(model, stock, lambda model: model(TOKENS).logits)
    families = [launch.build.kernel.family for launch in launches]
    counts = {family: families.count(family) for family in families}
    assert counts == {"rms_norm": 9 if family == "qwen3" else 5, "rope": 4, "attention": 2, "gemm": 15, "activation": 2}


def test_generates_the_stock_tokens_on_each_backend(llama, make):
    stock, tokens = llama.to(make.device), make.integers(2, 9, below=64)
    generate = {"attention_mask": left_padded(tokens), "max_new_tokens": 4, "do_sample": False}
    assert torch.equal(patched_copy(stock).generate(tokens, **generate), stock.generate(tokens, **generate))


def test_rows_may_have_their_own_positions(llama):
    positions = torch.stack([torch.arange(9), 3 * torch.arange(9) + 7])
    inputs = {"position_ids": positions, "attention_mask": torch.ones_like(TOKENS)}
    assert_as_accurate(patched_copy(llama), llama, lambda model: model(TOKENS, **inputs).logits)


def test_autocast_gives_each_module_its_stock_dtype():
    stock = build("qwen3")  # whose norms of q and k take bfloat16 with a float32 weight
    model, dtypes = patched_copy(stock), {}
    for each in (stock, model):
        seen = dtypes[each] = []
        for module in each.model.layers[0].modules():
            module.register_forward_hook(lambda _, inputs, out, seen=seen: seen.append(out[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        logits, stock_logits = model(TOKENS).logits, stock(TOKENS).logits
    assert dtypes[model] == dtypes[stock]
    exact = stock(TOKENS).logits
    assert (logits - exact).norm() <= 2 * (stock_logits - exact).norm()


def test_unpatch_restores_everything_however_often_it_was_patched(llama):
    config, logits = llama.config, llama(TOKENS).logits
    before = snapshot(llama)
    assert patch(llama) is llama
    once = snapshot(llama)
    assert snapshot(patch(llama)) == once
    assert unpatch(llama) is llama
    assert snapshot(llama) == snapshot(unpatch(llama)) == before
    assert llama.config is config
    assert torch.equal(llama(TOKENS).logits, logits)


def test_unpatch_keeps_edits_to_the_config(llama):
    patch(llama).resize_token_embeddings(80, mean_resizing=False)
    unpatch(llama)
    assert (llama.config.vocab_size, llama.config._attn_implementation) == (80, "sdpa")
    assert llama.model.layers[0].self_attn.config is llama.config


PACKED = {"input_ids": TOKENS[:1], "position_ids": torch.tensor([[*range(4), *range(5)]])}


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, pickled], ids=["itself", "copy", "pickle"])
def test_an_edit_to_a_parents_config_reaches_the_patched_model(duplicate):
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.LlavaConfig(text_config={"model_type": "llama", **SIZES}, vision_config=vision)
    stock = randomised(transformers.LlavaForConditionalGeneration(config))
    model = duplicate(patched_copy(stock))
    model.config.text_config.use_cache = stock.config.text_config.use_cache = False
    assert kernels_run_by(model) == ALL_KERNELS
    assert_as_accurate(model, stock, lambda model: model(**PACKED).logits)
    torch.testing.assert_close(model(**PACKED).logits[:, 4:], model(TOKENS[:1, 4:]).logits)
    model.config.text_config._attn_implementation = "eager"
    assert kernels_run_by(model) == ALL_KERNELS - {"attention"}


def test_a_config_from_before_patch_is_still_the_models():
    config = (model := build("llama", "eager")).config
    patch(model).config.vocab_size, config.use_cache = 80, False
    assert model.config == config and config.vocab_size == 80
    assert model(TOKENS).past_key_values is None
    copy.copy(model.config).use_cache = copy.deepcopy(model.config).use_cache = True
    assert not config.use_cache
    config.output_attentions = True
    assert [weights.shape for weights in model(TOKENS).attentions] == [(2, 4, 9, 9)] * 2


def test_a_patched_models_config_builds_other_models(llama):
    config = patch(llama).config
    assert type(transformers.AutoModelForCausalLM.from_config(config)) is transformers.LlamaForCausalLM
    assert type(config.from_dict(config.to_dict())) is transformers.LlamaConfig
    assert kernels_run_by(llama) == ALL_KERNELS


def test_a_custom_config_is_saved_with_its_own_code(tmp_path):
    class CustomConfig(transformers.LlamaConfig):
        _auto_class = "AutoConfig"

    patch(transformers.LlamaForCausalLM(CustomConfig(**SIZES))).config.save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "config.json").read_text())
    assert saved["auto_map"] == {"AutoConfig": "test_transformers.CustomConfig"}
    assert [file.name for file in tmp_path.glob("*.py")] == ["test_transformers.py"]


def test_unpatch_keeps_a_change_of_attention(llama):
    config = llama.config
    patch(llama).set_attn_implementation("eager")
    assert unpatch(llama).config is config and config._attn_implementation == "eager"


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("mask", [None, torch.ones(1, 9, dtype=torch.int64)], ids=["no mask", "mask"])
def test_positions_mean_packing_exactly_where_they_do_in_the_stock_model(llama, use_cache, mask):
    inputs = PACKED | {"use_cache": use_cache, "attention_mask": mask}
    assert_as_accurate(patched_copy(llama), llama, lambda model: model(**inputs).logits)


class LearnedFrequencies(torch.nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.frequencies = torch.nn.Parameter(stock.inv_freq.clone())

    def forward(self, x, position_ids):
        angles = (position_ids[..., None] * self.frequencies).repeat(1, 1, 2)
        return angles.cos(), angles.sin()


def test_learned_rotary_frequencies_get_the_stock_gradient(llama):
    def gradient(model):
        with torch.enable_grad():
            return torch.autograd.grad(model(TOKENS).logits.square().mean(), model.model.rotary_emb.frequencies)[0]

    llama.model.rotary_emb = LearnedFrequencies(llama.model.rotary_emb)
    torch.testing.assert_close(gradient(patched_copy(llama)), gradient(llama), rtol=1e-4, atol=1e-7)


def test_a_model_with_the_same_config_and_the_modeling_file_are_left_alone(llama):
    twin, names = transformers.LlamaForCausalLM(llama.config), dict(vars(modeling_llama))
    assert twin.config is llama.config
    assert kernels_run_by(patch(llama)) == ALL_KERNELS
    assert kernels_run_by(twin) == set()
    assert vars(modeling_llama) == names


def test_checkpoints_and_class_names_do_not_change(llama, tmp_path):
    model = patched_copy(llama)
    assert [type(module).__name__ for module in model.modules()] == [type(m).__name__ for m in llama.modules()]
    assert list(model.state_dict()) == list(llama.state_dict())
    model.save_pretrained(tmp_path / "patched")
    llama.save_pretrained(tmp_path / "stock")
    for name in ("config.json", "model.safetensors"):
        assert (tmp_path / "patched" / name).read_bytes() == (tmp_path / "stock" / name).read_bytes()
    assert json.loads((tmp_path / "patched" / "config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_copy_is_patched_and_independent(llama, duplicate):
    clone = duplicate(patch(llama))
    logits = llama(TOKENS).logits
    llama.model.norm.weight.zero_()
    assert kernels_run_by(clone) == ALL_KERNELS
    assert torch.equal(clone(TOKENS).logits, logits)
    assert kernels_run_by(unpatch(clone)) == set()
    assert kernels_run_by(llama) == ALL_KERNELS


def test_weights_may_be_replaced_after_patching(llama):
    model = patch(copy.deepcopy(llama).double()).to(torch.float32)
    assert_as_accurate(model, llama, lambda model: model(TOKENS).logits)


@pytest.mark.parametrize("wrapped_first", [True, False])
def test_accelerates_wrappers_keep_running(llama, wrapped_first):
    if not wrapped_first:
        patch(llama)
    for module in llama.model.modules():
        wrap_like_accelerate(module)
    assert kernels_run_by(patch(llama)) == ALL_KERNELS
    assert kernels_run_by(unpatch(llama)) == set()
    assert llama.model.norm.calls == llama.model.layers[0].self_attn.calls == 2


def test_a_forward_that_cannot_be_seen_through_is_reported(llama):
    hide_forward(llama.model.norm)
    with pytest.warns(UserWarning, match="skipped LlamaRMSNorm with a replaced forward"):
        patch(llama)
    hide_forward(llama.model.layers[0].self_attn)
    with pytest.warns(UserWarning, match="LlamaAttention with a replaced forward may go on"):
        unpatch(llama)


def test_compiles_whole_beside_a_stock_model(llama):
    model = patched_copy(llama)
    compiled = torch.compile(lambda model: model(TOKENS, use_cache=False).logits, fullgraph=True, backend="aot_eager")
    for each, kernels in ((llama, set()), (model, ALL_KERNELS)):
        with recorded(events.Launched) as launches:
            assert_as_accurate(each, llama, lambda m, each=each: compiled(m) if m is each else m(TOKENS).logits)
        assert {launch.build.kernel.family for launch in launches} == kernels


def test_attention_keeps_its_decorators(llama):
    """Some releases rename `past_key_values` in one, and without it the cache would vanish into `**kwargs`."""
    attention, cache = patch(llama).model.layers[0].self_attn, transformers.DynamicCache()
    hidden = torch.ones(1, 3, SIZES["hidden_size"])
    tables = llama.model.rotary_emb(hidden, torch.arange(3)[None])
    with warnings.catch_warnings(action="ignore"):
        attention(hidden, tables, None, past_key_values=cache)
    assert cache.get_seq_length() == 3


def test_our_norm_and_rope_work_beside_torchs_attention(llama):
    def gradients(model):
        with torch.enable_grad():
            loss = model(TOKENS).logits.square().mean()
            return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])

    model = patched_copy(llama)
    model.set_attn_implementation("sdpa")
    assert kernels_run_by(model) == ALL_KERNELS - {"attention"}
    assert_as_accurate(model, llama, gradients)


def test_attention_in_a_models_own_code_is_named_and_left():
    stock = build("bloom", "eager")
    with pytest.warns(UserWarning, match=r"skipped BloomAttention\."):
        model = patched_copy(stock)
    assert kernels_run_by(model) == {"rms_norm", "gemm", "activation"}  # LayerNorm is a form of that kernel
    assert_as_accurate(model, stock, lambda model: model(TOKENS).logits)


def test_one_attention_that_is_left_keeps_the_mask_for_all(llama):
    hide_forward(llama.model.layers[1].self_attn)
    with pytest.warns(UserWarning, match="skipped LlamaAttention"):
        patch(llama)
    assert kernels_run_by(llama) == ALL_KERNELS - {"attention"}


def test_the_report_says_what_was_replaced_and_why_the_rest_was_left(llama):
    assert {entry.why_left for entry in report(llama)} == {"it is not patched"}
    llama.model.layers[0].mlp.act_fn = torch.nn.Mish()
    entries = {entry.name: entry for entry in report(patch(llama))}
    assert [entries[name].op for name in ("", "lm_head", "model.norm", "model.layers.1.mlp")] == [
        "loss",
        "linear",
        "rms_norm",
        "gate",
    ]
    rows = [row.split(maxsplit=2) for row in str(report(llama)).splitlines()]
    assert ["LlamaRMSNorm", "5", "rms_norm"] in rows and ["LlamaAttention", "2", "attention"] in rows
    assert rows[-1][:2] == ["Mish", "1"] and rows[-1][2].startswith("it is none of silu")


@pytest.mark.parametrize(("version", "kernels"), [(1, {"rms_norm", "rope", "attention"}), (2, ALL_KERNELS)])
def test_a_stored_pickle_opens_patched(version, kernels):
    model = torch.load(ROOT / "tests" / "stored" / f"patched_model_{version}.pt", weights_only=False)
    with recorded(events.Launched) as launches:
        logits = model(TOKENS % 8).logits
    assert {launch.build.kernel.family for launch in launches} == kernels
    torch.testing.assert_close(logits, unpatch(model)(TOKENS % 8).logits)
    assert type(model.model.norm) is modeling_llama.LlamaRMSNorm


def test_an_error_changes_nothing(llama):
    llama.model.norm = torch.nn.GroupNorm(1, 9)
    before = snapshot(llama)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="skipped GroupNorm"):
        patch(llama)
    llama.set_attn_implementation("eager")
    llama.config.output_attentions = True
    with pytest.raises(NotImplementedError, match="output_attentions"):
        patch(llama)
    assert snapshot(llama) == before


def test_a_model_inside_a_wrapper_is_found(llama):
    patch(torch.nn.ModuleDict({"base": llama}))
    assert kernels_run_by(llama) == ALL_KERNELS


@pytest.mark.parametrize("function", [patch, unpatch, report])
@pytest.mark.parametrize("model", ["meta-llama/Llama-3.2-1B", torch.nn.Linear(1, 1)], ids=["name", "module"])
def test_what_is_no_model_is_refused(function, model):
    with pytest.raises(TypeError, match="model must be a transformers model"):
        function(model)


def test_loads_lazily_and_says_what_to_install():
    result = run_python("""
        import sys, hpex_hidet
        hpex_hidet.integrations
        assert "transformers" not in sys.modules
        sys.modules["transformers"] = None
        try:
            hpex_hidet.integrations.transformers
        except ImportError as error:
            print(error)
    """)
    assert "pip install transformers" in result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("padded", [False, True])
def test_smollm2_gives_the_stock_tokens_and_stops_compiling(padded):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = ["The three laws of motion that Isaac Newton wrote down in 1687 say that", "Once upon a time"]
    inputs = tokenizer(prompts if padded else prompts[:1], padding=True, return_tensors="pt")
    assert inputs.attention_mask.all() != padded

    def generate(count):
        with recorded(events.Launched) as launches:
            tokens = model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, do_sample=False)
        return tokens, {launch.build for launch in launches}

    expected, _ = generate(48)
    patch(model)
    _, first_builds = generate(6)  # the last of these is replayed
    with recorded(events.Compiled) as compiles:
        tokens, builds = generate(48)
    assert torch.equal(tokens, expected)
    assert {build.kernel.family for build in builds} == ALL_KERNELS
    assert builds <= first_builds
    assert not compiles
