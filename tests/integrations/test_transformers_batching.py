"""`generate_batch` with our attention, against the stock model's."""

import copy

import pytest
import torch
import transformers

from families import patched_copy, tiny
from helpers import quick_first, recorded
from hpex_hidet._runtime import events
from hpex_hidet.integrations.transformers import patch, report, unpatch
from tiny_models import TOKENS, build

pytestmark = pytest.mark.skipif(
    not hasattr(transformers.ContinuousBatchingManager, "_build_cache_and_batch_processor"),
    reason="this release of transformers batches in another way",
)
_generator = torch.Generator().manual_seed(0)
PROMPTS = [torch.randint(3, 64, (length,), generator=_generator).tolist() for length in (5, 41, 1, 17, 23)]
PROMPTS.append(PROMPTS[1][:30])  # which shares pages


def generated(model, persistent=False, **settings):
    """With so few tokens and requests to a batch, prompts come in chunks and beside other sequences' steps."""
    settings = dict(page_size=8, num_blocks=64, max_batch_tokens=24, max_requests_per_batch=4) | settings
    results = model.generate_batch(
        PROMPTS,
        transformers.GenerationConfig(max_new_tokens=14, do_sample=False, eos_token_id=-1),
        transformers.ContinuousBatchingConfig(**settings),
        progress_bar=False,
        persistent_manager=persistent,
    )
    assert [result.error for result in results.values()] == [None] * len(PROMPTS)
    return [result.generated_tokens for result in results.values()]


MODELS = [
    ("llama", {}),
    ("qwen2", dict(use_sliding_window=True, sliding_window=11, max_window_layers=1)),
    ("mistral", dict(sliding_window=8)),
    ("gpt_oss", dict(sliding_window=11, num_local_experts=4, num_experts_per_tok=2)),
]


@pytest.mark.parametrize(("family", "settings"), quick_first(MODELS, 2), ids=[family for family, _ in MODELS])
def test_a_patched_model_gives_the_stock_tokens_and_stays_patched(family, settings):
    stock = build(family, "eager", **settings)
    model = patch(copy.deepcopy(stock))
    before = str(report(model))
    with recorded(events.Launched) as launches:
        assert generated(model) == generated(stock)
    assert any(getattr(launch.build.problem, "packed", None) == "pages" for launch in launches)
    assert str(report(model)) == before and model.config._attn_implementation == "hpex_hidet"
    with torch.no_grad():
        torch.testing.assert_close(model(TOKENS).logits, stock(TOKENS).logits, atol=1e-4, rtol=1e-4)


def test_a_model_loaded_with_ours_gathers_no_keys_as_it_decodes(monkeypatch):
    settings, gathers = MODELS[1][1], []
    expected, index_select = (
        generated(build("qwen2", **settings), max_batch_tokens=128, max_requests_per_batch=8),
        torch.index_select,
    )
    monkeypatch.setattr(torch, "index_select", lambda *arguments: gathers.append(1) or index_select(*arguments))
    assert (
        generated(build("qwen2", "hpex_hidet", **settings), max_batch_tokens=128, max_requests_per_batch=8) == expected
    )
    assert not gathers


def test_a_kept_manager_serves_again_until_the_attention_changes():
    model = patch(build("llama"))
    expected = generated(model, persistent=True)
    assert generated(model, persistent=True) == expected
    with pytest.raises(RuntimeError, match="destroy_cached_continuous_batching_manager"):
        generated(unpatch(model))
    model.destroy_cached_continuous_batching_manager()
    assert generated(model) == expected


@pytest.mark.slow
def test_a_soft_cap_applies_as_in_generate():
    stock = build("gemma2", "eager", sliding_window=11, attn_logit_softcapping=0.5)
    alone = [stock.generate(torch.tensor([prompt]), max_new_tokens=14, do_sample=False)[0, -14:] for prompt in PROMPTS]
    assert generated(patch(copy.deepcopy(stock))) == [tokens.tolist() for tokens in alone]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gpt2", "phi3", "gemma3", "deepseek_v3", "mixtral"])
def test_other_families(family):
    stock = tiny(family, "eager" if family == "gemma3" else "sdpa")
    model = patched_copy(stock)
    assert generated(model) == generated(stock)
    assert model.get_decoder().config._attn_implementation == "hpex_hidet"


@pytest.mark.slow
def test_the_padding_that_compiling_brings():
    compiled = transformers.CompileConfig(backend="eager", mode=None, fullgraph=False, dynamic=True)
    settings = dict(varlen_compile_config=compiled, decode_compile_config=compiled)
    with torch.compiler.set_stance("force_eager"):
        padded = generated(build("qwen2", "hpex_hidet", **MODELS[1][1]), **settings)
    assert padded == generated(build("qwen2", **MODELS[1][1]))
