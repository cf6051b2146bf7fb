"""`attn_implementation="hpex_hidet"`, against transformers' own attention on tiny models with random weights."""

import copy
import inspect
import warnings

import pytest
import torch
import transformers

from helpers import recorded
from hpex_hidet._runtime import events
from hpex_hidet.integrations.transformers import _attention, patch
from tiny_models import SIZES, TOKENS, assert_as_accurate, build, left_padded

# Every model here has heads of 16 channels, as each head size costs a compile.


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def compare(call, family="llama", stock_attention="sdpa", **settings):
    """Returns the problems that our attention was given."""
    with recorded(events.Launched) as launches:
        assert_as_accurate(build(family, "hpex_hidet", **settings), build(family, stock_attention, **settings), call)
    assert {launch.build.kernel.family for launch in launches} == {"attention"}
    return [launch.build.problem for launch in launches]


def in_chunks(model, sizes, cache, mask=None):
    """The logits of TOKENS, fed to the model a chunk at a time."""
    logits, seen = [], 0
    for chunk in TOKENS.split(sizes, dim=1):
        seen += chunk.shape[1]
        # The cache goes by position, as its keyword differs between releases.
        logits.append(model(chunk, None if mask is None else mask[:, :seen], None, cache).logits)
    logits = torch.cat(logits, dim=1)
    return logits if mask is None else logits[mask.bool()]


def test_an_unpadded_prompt_and_its_decoding_need_no_mask():
    mask = torch.ones_like(TOKENS)
    problems = compare(lambda model: in_chunks(model, [10, 1, 1], transformers.DynamicCache(), mask))
    assert [(problem.mask, problem.causal) for problem in problems] == [(None, True)] * 2 + [(None, False)] * 4


@pytest.mark.parametrize("padded", [False, True], ids=["unpadded", "padded"])
@pytest.mark.parametrize("static", [False, True], ids=["dynamic", "static"])
@pytest.mark.parametrize("window", [None, 4], ids=["full", "windowed"])
def test_chunks_and_decoding(window, static, padded):
    def call(model):
        options = {"max_cache_len": 20} if static else {}
        cache = (transformers.StaticCache if static else transformers.DynamicCache)(config=model.config, **options)
        return in_chunks(model, [5, 5, 1, 1], cache, left_padded(TOKENS) if padded else None)

    compare(call, "mistral", sliding_window=window)


def test_generate_with_a_static_cache():
    options = {"attention_mask": left_padded(TOKENS), "max_new_tokens": 4, "do_sample": False}
    tokens = build("llama", "hpex_hidet").generate(TOKENS, cache_implementation="static", **options)
    assert torch.equal(tokens, build("llama").generate(TOKENS, **options))


@pytest.mark.parametrize("window", [None, 4], ids=["full", "windowed"])
@pytest.mark.parametrize("told_by", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_do_not_see_each_other(told_by, window):
    model, stock = (build("mistral", attention, sliding_window=window) for attention in ("hpex_hidet", "sdpa"))
    boundaries, positions = torch.tensor([0, 5, 12], dtype=torch.int32), torch.tensor([[*range(5), *range(7)]])
    # With a cache, transformers does not look for packing in the positions.
    options = {"use_cache": False}
    if told_by == "cu_seq_lens":
        options = {"use_cache": True, "cu_seq_lens_q": boundaries, "cu_seq_lens_k": boundaries}

    def call(each):
        if each is model:
            return model(TOKENS[:1], position_ids=positions, **options).logits
        return torch.cat([each(sequence).logits for sequence in TOKENS[:1].split([5, 7], dim=1)], dim=1)

    assert_as_accurate(model, stock, call)


def test_a_callers_additive_mask():
    bias = torch.randn(2, 1, 12, 12, generator=torch.Generator().manual_seed(1))
    compare(lambda model: model(TOKENS, attention_mask=bias.to(model.dtype)).logits)


@pytest.mark.parametrize("padded", [False, True], ids=["unpadded", "padded"])
def test_an_encoder_is_not_causal(padded):
    mask = left_padded(TOKENS) if padded else None
    compare(lambda model: model(TOKENS, attention_mask=mask).last_hidden_state, "bert", kind=transformers.AutoModel)


@pytest.mark.parametrize("padded", [False, True], ids=["unpadded", "padded"])
@pytest.mark.parametrize("family", ["bart", "t5"])
def test_cross_attention_and_position_biases(family, padded):
    if family == "t5" and not transformers.T5Model._supports_sdpa:
        pytest.skip("in this release, T5 computes attention in its own code")
    sizes = {"vocab_size": 64, "d_model": 64} | {
        "bart": {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32}
        | {"encoder_attention_heads": 4, "decoder_attention_heads": 4},
        "t5": {"num_layers": 1, "num_heads": 4, "d_kv": 16, "d_ff": 32},
    }[family]
    inputs = {"attention_mask": left_padded(TOKENS) if padded else None, "decoder_input_ids": TOKENS[:, :7]}
    compare(lambda model: model(TOKENS, **inputs).last_hidden_state, family, kind=transformers.AutoModel, sizes=sizes)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"output_attentions": True}, "attention weights"),
        ({"s_aux": torch.zeros(2, 4)}, "attention sinks"),
        ({"temperatures": torch.ones(4)}, r"does not know \(temperatures"),
        ({"head_mask": torch.ones(4)}, "head masks"),
        ({"indices": torch.zeros(4)}, "sparse attention"),
        ({"cu_seq_lens_q": torch.tensor([0, 12, 24])}, "one packed row"),
    ],
    ids=["weights", "sinks", "unknown", "head mask", "sparse", "two packed rows"],
)
def test_what_is_not_computed_is_refused(inputs, message):
    model = build("llama", "hpex_hidet").train()
    with warnings.catch_warnings(action="ignore"), pytest.raises(NotImplementedError, match=message):
        model(TOKENS, **inputs)


LONG = torch.randint(1, 64, (2, 40), generator=torch.Generator().manual_seed(0))
POSITIONS = torch.arange(40)
CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaModel.forward).parameters else "past_key_values"
BATCHES = {
    "unpadded": {},
    "left": {"attention_mask": (torch.tensor([[0], [13]]) <= POSITIONS).long()},
    "right": {"attention_mask": (torch.tensor([[40], [21]]) > POSITIONS).long()},
    "packed": {"position_ids": POSITIONS % torch.tensor([[33], [11]])},
}
WINDOWED = {"sliding_window": 9}
MIXED = WINDOWED | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "experts_implementation": "eager"}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
DECODERS = {
    "gemma2": MIXED | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    "gpt_oss": MIXED | EXPERTS | {"num_local_experts": 4},
    "llama": {},
    "mistral": WINDOWED,
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": MIXED | {"use_sliding_window": True},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 16},
    "mixtral": WINDOWED | EXPERTS | {"num_local_experts": 4},
    "gemma3_text": MIXED,
    "phi3": WINDOWED,
    "olmo2": {},
    "granite": {"attention_multiplier": 0.4},
    "smollm3": {"no_rope_layer_interval": 2},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "head_dim": 8},
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "gpt_neox": {},
}


def ours_and_stock(family, kind=transformers.AutoModelForCausalLM, sizes=None):
    attentions = "hpex_hidet", "eager" if family in ("gemma2", "gpt_oss", "bloom") else "sdpa"
    return [build(family, attention, kind, sizes or SIZES | DECODERS[family]) for attention in attentions]


def result_and_gradients(model, inputs):
    """Of the padding too."""
    with torch.enable_grad():
        result = model(**inputs)[0]
        weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0))
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        gradients = torch.autograd.grad((result * weights).sum(), trained, materialize_grads=True)
    return result, torch.cat([gradient.flatten() for gradient in gradients])


def assert_same(ours, expected):
    """Two runs of a whole model in float32 differ by some tens of roundings of its largest value."""
    for one, other in zip(ours, expected, strict=True):
        assert (one - other).abs().max() <= 2e-5 * other.abs().max()


def assert_trains_alike(model, stock, inputs):
    with recorded(events.Launched) as launches:
        assert_same(result_and_gradients(model, inputs), result_and_gradients(stock, inputs))
    assert {"attention", "attention_backward"} <= {launch.build.kernel.name for launch in launches}
    return [launch.build.problem for launch in launches if launch.build.kernel.family == "attention"]


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_each_decoder_trains_and_decodes_as_the_stock_one(family):
    def cached(model, static):
        options = {"max_cache_len": 48} if static else {}
        cache = (transformers.StaticCache if static else transformers.DynamicCache)(config=model.config, **options)
        mask, cuts = BATCHES["left"]["attention_mask"], ((0, 19), (19, 37), (37, 39), (39, 40))
        chunks = [model(LONG[:, a:b], **{"attention_mask": mask[:, :b], CACHE: cache}).logits for a, b in cuts]
        return torch.cat(chunks, dim=1)[mask.bool()]

    models = ours_and_stock(family)
    for name, batch in BATCHES.items():
        problems = assert_trains_alike(*models, {"input_ids": LONG, "use_cache": False, **batch})
        # Under "eager" a row that sees only padding takes the mean of all values, for which we need the real mask.
        assert not any(problem.mask for problem in problems) or (family == "gemma2" and name in ("left", "right"))
    assert_same(*([cached(model, static) for static in (False, True)] for model in models))


@pytest.mark.parametrize(("family", "feature"), [("gemma2", "capped"), ("gpt_oss", "sinks")])
def test_soft_caps_and_sinks(family, feature):
    inputs = {"input_ids": LONG, "use_cache": False, **BATCHES["packed"]}
    problems = assert_trains_alike(*ours_and_stock(family), inputs)
    assert all(getattr(problem, feature) and problem.spans and not problem.mask for problem in problems)


@pytest.mark.slow
@pytest.mark.parametrize("batch", ["unpadded", "left", "right"])
@pytest.mark.parametrize("family", ["bert", "t5", "whisper"])
def test_encoders_train_as_the_stock_ones(family, batch):
    mask = BATCHES[batch].get("attention_mask")
    whisper = {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 20, "decoder_start_token_id": 1}
    for side in ("encoder", "decoder"):
        whisper |= {f"{side}_layers": 1, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 32}
    features = torch.randn(2, 8, 40, generator=torch.Generator().manual_seed(0))
    sizes, inputs = {
        "bert": (SIZES, {"input_ids": LONG, "attention_mask": mask}),
        "t5": (
            {"vocab_size": 64, "d_model": 64, "num_layers": 1, "num_heads": 4, "d_kv": 16, "d_ff": 32},
            {"input_ids": LONG, "attention_mask": mask, "decoder_input_ids": LONG, "decoder_attention_mask": mask},
        ),
        "whisper": (
            whisper | {"vocab_size": 64, "pad_token_id": 0},
            {"input_features": features, "decoder_input_ids": LONG, "decoder_attention_mask": mask},
        ),
    }[family]
    assert_trains_alike(*ours_and_stock(family, transformers.AutoModel, sizes), inputs)


@pytest.mark.parametrize("batch", ["unpadded", "left"])
def test_a_model_with_attention_of_its_own_gets_the_mask_of_eager(batch):
    models = ours_and_stock("bloom", sizes={"vocab_size": 64, "hidden_size": 64, "n_head": 4})
    assert torch.equal(*(model(LONG, **BATCHES[batch]).logits for model in models))


def hide_a_key(mask):
    mask[:, :, 20:, 15] = False
    return mask


EDITS = {
    "in place": hide_a_key,
    "through a view": lambda mask: (mask.select(3, 15).fill_(False), mask)[1],
    "a copy": lambda mask: hide_a_key(mask.clone()),
    "additive": lambda mask: torch.where(mask, POSITIONS / 9, -1e9),
    "only read": lambda mask: mask if sum(mask.tolist()[0][0][-1]) == 40 else None,
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_code_that_reads_or_edits_the_mask_gets_a_real_one(edit, mode):
    def hook(module, arguments, keywords):
        return arguments, keywords | {"attention_mask": EDITS[edit](keywords["attention_mask"])}

    models = ours_and_stock("llama")
    for model in models:
        model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    with mode():
        assert_same(*([model(LONG, **BATCHES["right"]).logits] for model in models))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_a_layer_whose_mask_goes_by_position_makes_no_dense_one(reentrant):
    model = build("gpt2", "hpex_hidet", attn_pdrop=0.0).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.enable_grad(), recorded(events.Launched) as launches:
        model(LONG, use_cache=False, **BATCHES["right"]).logits.sum().backward()
    assert launches and all(launch.build.problem.spans and not launch.build.problem.mask for launch in launches)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by layer"])
@pytest.mark.parametrize(("family", "batch"), [("gemma2", "packed"), ("gpt_oss", "right"), ("mistral", "left")])
def test_compiled_models(family, batch, whole):
    torch.compiler.reset()
    model, stock = ours_and_stock(family)
    parts = [model] if whole else [layer.self_attn for layer in model.model.layers]
    for part in parts:  # these experts branch on their data
        part.compile(backend="aot_eager", fullgraph=not (whole and family == "gpt_oss"))
    problems = assert_trains_alike(model, stock, {"input_ids": LONG, "use_cache": False, **BATCHES[batch]})
    assert all(problem.spans for problem in problems)


def test_a_compiled_union_inside_packing_keeps_its_dense_mask():
    masks, config = transformers.masking_utils, build("llama").config

    def make(name, blocks):
        rule = masks.or_masks(masks.causal_mask_function, masks.blockwise_overlay(blocks))
        rule = masks.and_masks(rule, masks.packed_sequence_mask_function(POSITIONS[None] // 30))
        options = {"mask_function": rule, "allow_is_causal_skip": False, "config": config, "cache_position": POSITIONS}
        return masks.ALL_MASK_ATTENTION_FUNCTIONS[name](batch_size=1, q_length=40, kv_length=40, **options).clone()

    compiled, blocks = torch.compile(make, backend="eager", fullgraph=True), POSITIONS[None] % 7
    assert torch.equal(compiled("hpex_hidet", blocks), make("sdpa", blocks))


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["whole", "by layer"])
def test_compiled_code_that_edits_the_mask(whole):
    def hook(module, arguments, keywords):
        hide_a_key(keywords["attention_mask"])

    torch.compiler.reset()
    models = ours_and_stock("llama")
    for model in models:
        model.model.layers[0].self_attn.register_forward_pre_hook(hook, with_kwargs=True)
    for part in models[:1] if whole else models[0].model.layers:
        part.compile(backend="aot_eager")
    assert_same(*([model(LONG, **BATCHES["right"]).logits] for model in models))


def test_a_patched_model_gets_its_weights_from_its_own_eager_attention():
    stock = build("llama", "eager")
    model = patch(copy.deepcopy(stock))
    assert_same(*(each(LONG, output_attentions=True, **BATCHES["left"]).attentions for each in (model, stock)))


def test_a_patched_model_leaves_an_unknown_keyword_to_its_own_attention(monkeypatch):
    def with_gain(*arguments, gain=1.0, **keywords):
        return plain(*arguments, **keywords)[0] * gain, None

    functions, stock = transformers.AttentionInterface._global_mapping, build("llama")
    plain = functions["sdpa"]
    monkeypatch.setitem(functions, "sdpa", with_gain)
    model = patch(copy.deepcopy(stock))
    with recorded(events.Launched) as launches:
        assert_same(*([each(LONG, gain=3.0).logits] for each in (model, stock)))
    assert "attention" not in {launch.build.kernel.family for launch in launches}
    assert _attention.knows(["scaling", "softcap", "s_aux"]) and not _attention.knows(["scaling", "gain"])
