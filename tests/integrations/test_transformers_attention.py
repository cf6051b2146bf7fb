"""`attn_implementation="hpex_hidet"`, against transformers' own attention on tiny models with random weights."""

import warnings

import pytest
import torch
import transformers

import hpex_hidet.integrations.transformers  # noqa: F401
from helpers import recorded
from hpex_hidet._runtime import events
from tiny_models import TOKENS, assert_as_accurate, build, left_padded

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
    ("family", "settings", "inputs", "message"),
    [
        ("gemma2", {}, {}, "soft-capped scores|gemma2 does not"),
        ("llama", {}, {"softcap": 30.0}, "soft-capped scores"),
        ("llama", {}, {"output_attentions": True}, "attention weights"),
        ("llama", {}, {"s_aux": torch.zeros(4)}, "attention sinks"),
        ("llama", {}, {"head_mask": torch.ones(4)}, "head masks"),
        ("llama", {}, {"indices": torch.zeros(4)}, "sparse attention"),
        ("llama", {}, {"cu_seq_lens_q": torch.tensor([0, 12, 24])}, "one packed row"),
    ],
    ids=["gemma2", "softcap", "weights", "sinks", "head mask", "sparse", "two packed rows"],
)
def test_what_is_not_computed_is_refused(family, settings, inputs, message):
    model = build(family, "hpex_hidet", **settings).train()
    with warnings.catch_warnings(action="ignore"), pytest.raises(NotImplementedError, match=message):
        model(TOKENS, **inputs)


def test_a_model_with_attention_of_its_own_never_loses_its_mask():
    if not hasattr(transformers.models.bloom.modeling_bloom, "create_causal_mask"):
        pytest.skip("in this release, Bloom makes its own mask too")
    model = build("bloom", "hpex_hidet", sizes={"vocab_size": 64, "hidden_size": 64, "n_head": 4})
    with pytest.raises(NotImplementedError, match="bloom does not"):
        model(TOKENS)
