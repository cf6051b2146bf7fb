"""`generate` on a patched model replays its steps, and behaves as the stock model's does."""

import copy
import functools
import gc
import inspect
import io
import threading
import weakref

import peft
import psutil
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from families import CAUSAL, patched_copy, tiny
from helpers import recorded
from hpex_hidet._runtime import events
from hpex_hidet.integrations.transformers import _room, patch, unpatch
from tiny_models import SIZES, TOKENS, build, left_padded, randomised

CACHE = "cache" if "cache" in inspect.signature(transformers.LlamaForCausalLM.forward).parameters else "past_key_values"
SETTINGS = {"llama": {}, "qwen2": {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}}


@pytest.fixture(autouse=True)
def short_rooms(monkeypatch):
    for name, value in {"_FEWEST_TOKENS": 32, "_SHORTEST": 32, "_LONGEST_STRETCH": 32}.items():
        monkeypatch.setattr(_room, name, value)


def pair(family="llama", **settings):
    stock = build(family, **SETTINGS.get(family, {}), **settings)
    return patch(copy.deepcopy(stock)), stock


def generate(model, tokens=TOKENS, count=24, **options):
    options = {"attention_mask": left_padded(tokens), "do_sample": False, "output_logits": True} | options
    torch.manual_seed(0)
    return model.generate(tokens, max_new_tokens=count, return_dict_in_generate=True, **options)


def replays(model):
    steps = vars(model).get("_hpex_hidet_steps")
    return sum(step.replays for step in steps._steps.values()) if steps else 0


def assert_same(found, expected):
    assert torch.equal(found.sequences, expected.sequences)
    torch.testing.assert_close(found.logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert type(found[CACHE]) is type(expected[CACHE])
    for ours, theirs in zip(found[CACHE].layers, expected[CACHE].layers, strict=True):
        assert (type(ours), ours.get_seq_length()) == (type(theirs), theirs.get_seq_length())
        torch.testing.assert_close((ours.keys, ours.values), (theirs.keys, theirs.values), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", SETTINGS)
@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 3}, {"repetition_penalty": 1.3}, {"do_sample": True, "top_k": 8}, {"attention_mask": None}],
    ids=str,
)
def test_tokens_logits_and_cache_are_the_stock_models(family, options):
    model, stock = pair(family)
    assert_same(generate(model, count=60, **options), generate(stock, count=60, **options))
    assert replays(model) > 40


def test_steps_replay_on_each_backend(make):
    model, stock = (each.to(make.device) for each in pair())
    tokens = TOKENS.to(make.device)
    assert_same(generate(model, tokens, 8), generate(stock, tokens, 8))
    assert replays(model) == 3


shared_pair = functools.cache(pair)


@given(st.integers(1, 70), st.integers(1, 12), st.integers(1, 12))
def test_a_returned_cache_can_be_used_again(prompt, first, second):
    model, stock = shared_pair("qwen2")
    tokens = torch.randint(1, 64, (2, prompt + 3), generator=torch.Generator().manual_seed(prompt))

    def twice(model):
        output = generate(model, tokens, first)
        return generate(model, torch.cat([output.sequences, TOKENS[:, :2]], 1), second, **{CACHE: output[CACHE]})

    assert_same(twice(model), twice(stock))


def test_a_returned_cache_is_dense_and_no_larger_than_its_tokens():
    model, _ = pair()
    for layer in generate(model)[CACHE].layers:
        assert layer.keys.is_contiguous() and layer.values.untyped_storage().nbytes() == layer.values.nbytes


def test_the_cache_grows_in_place_and_nothing_is_compiled_again():
    model, _ = pair()
    generate(model, count=16)
    cache, addresses = transformers.DynamicCache(), []

    def note(tokens, scores):
        addresses.append(cache.layers[0].keys.data_ptr())
        return scores

    with recorded(events.Compiled) as compiled:
        generate(model, count=16, logits_processor=[note], **{CACHE: cache})
    assert len(set(addresses[1:])) == 1 and not compiled


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
def test_a_callback_may_keep_and_edit_the_caches_tensors(options):
    def run(model):
        cache, kept = transformers.DynamicCache(), []

        def meddle(tokens, scores):
            kept.append(cache.layers[0].keys)
            if len(kept) == 9:
                cache.layers[1].values.mul_(0.5)
            if len(kept) == 14:
                cache.layers[1].keys = cache.layers[1].keys * 2
            return scores

        return generate(model, logits_processor=[meddle], **{CACHE: cache}, **options), kept

    (ours, our_keys), (theirs, their_keys) = map(run, pair())
    assert_same(ours, theirs)
    torch.testing.assert_close(our_keys, their_keys, rtol=1e-4, atol=1e-4)


def test_streamers_and_stopping_criteria_see_each_token():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    def run(model):
        def is_long(tokens, scores, **keywords):
            return torch.full((2,), tokens.shape[1] >= 25)

        return generate(model, streamer=(streamer := Streamer()), stopping_criteria=[is_long]), streamer

    (ours, our_stream), (theirs, their_stream) = map(run, pair())
    assert_same(ours, theirs)
    assert our_stream == their_stream and len(our_stream) == 15


def test_stop_strings_keep_our_attention_and_the_graphs():
    model, stock = pair()
    letters = {chr(ord("0") + token): token for token in range(64)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.BPE(letters, [])), pad_token="0"
    )
    tokenizer.backend_tokenizer.decoder = tokenizers.decoders.Fuse()
    ending = tokenizer.decode(generate(stock, TOKENS[:1]).sequences[0, 12:28])
    options = {"tokens": TOKENS[:1], "stop_strings": [ending], "tokenizer": tokenizer}
    expected = generate(stock, **options)
    for each in (model, build("llama", "hpex_hidet")):
        assert_same(generate(each, **options), expected)
    assert expected.sequences.shape == (1, 28) and replays(model) == 11


def scale_in_place(model):
    model.model.layers[0].mlp.up_proj.weight.data.mul_(2)


def replace_a_weight(model):
    layer = model.model.layers[1].self_attn.o_proj
    layer.weight = nn.Parameter(layer.weight * -1)


def replace_the_head(model):
    model.lm_head = nn.Sequential(model.lm_head, nn.Hardtanh(-0.5, 2))


def change_a_setting(model):
    model.model.norm.variance_epsilon = 9.0


def add_a_hook(model):
    model.model.layers[0].register_forward_hook(lambda module, arguments, output: output + 1)


@pytest.mark.parametrize("change", [scale_in_place, replace_a_weight, replace_the_head, change_a_setting, add_a_hook])
def test_a_change_in_the_middle_of_a_text_counts_at_once(change):
    def run(model):
        def meddle(tokens, scores):
            if tokens.shape[1] == 22:
                change(model)
            return scores

        return generate(model, logits_processor=[meddle])

    assert_same(*map(run, pair()))


def test_a_replaced_small_weight_counts():
    model, other = (patch(build("llama"), weights="int8") for _ in range(2))
    generate(model)
    for each in (model, other):
        first, second = (layer.mlp.up_proj for layer in each.model.layers)
        first.weight.data = second.weight.data
    assert_same(generate(model), generate(other))
    assert replays(model)


def test_hooks_see_each_step_once_and_graphs_return_when_they_go():
    model, stock = pair()
    generate(model)
    lengths, before = [], replays(model)
    with model.model.layers[1].self_attn.register_forward_pre_hook(
        lambda module, arguments, keywords: lengths.append(keywords[CACHE].get_seq_length()), with_kwargs=True
    ):
        generate(model)
    assert lengths == list(range(12, 36)) and replays(model) <= before
    assert_same(generate(model), generate(stock))
    assert replays(model) > 0


def test_a_module_with_side_effects_runs_once_a_step():
    class Counter(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x

    model, _ = pair()
    model.model.norm = nn.Sequential(model.model.norm, counter := Counter())
    generate(model)
    assert counter.calls == 24


def test_dropout_that_is_left_on_draws_what_it_does_in_the_stock_model():
    model, stock = pair()
    for each in (model, stock):
        each.model.norm = nn.Sequential(each.model.norm, nn.Dropout(0.2))
    assert_same(generate(model, do_sample=True), generate(stock, do_sample=True))


def test_a_replica_does_not_replay_its_originals_graphs():
    def run(model):
        generate(model)
        replace_the_head(replica := model._replicate_for_data_parallel())
        return generate(replica)

    assert_same(*map(run, pair()))


def test_a_spell_of_changes_does_not_put_graphs_off_for_good():
    model, _ = pair()
    for epsilon in range(1, 13):
        model.model.norm.variance_epsilon = epsilon
        generate(model, count=16)
    while replays(model) < 40:
        generate(model, count=16)
    before = replays(model)
    generate(model, TOKENS[:1], count=16)
    assert replays(model) - before == 11


def test_switched_adapters_are_honoured():
    def run(model):
        torch.manual_seed(0)
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False), "a")
        model.add_adapter("b", peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
        outputs = [generate(model.eval())]
        model.set_adapter("b")
        outputs.append(generate(model))
        with model.disable_adapter():
            outputs.append(generate(model))
        return [*outputs, generate(model.merge_and_unload())]

    model, stock = pair()
    for ours, theirs in zip(run(model), run(stock), strict=True):
        assert_same(ours, theirs)


def test_a_window_that_only_the_cache_applies():
    assert_same(*(generate(model, TOKENS[:, :4], 40) for model in pair("llama", sliding_window=20)))


@pytest.mark.parametrize("prompt", [12, 28])  # after 28, the step that is recorded fills its room
def test_a_model_that_goes_by_its_caches_length_is_not_replayed(prompt):
    class ByLength(transformers.LlamaForCausalLM):
        def forward(self, input_ids=None, labels=None, attention_mask=None, **keywords):
            output = super().forward(input_ids, attention_mask, **keywords)
            output.logits = output.logits * keywords[CACHE].layers[0].keys.shape[2]
            return output

    model, stock = build("llama"), build("llama")
    model.__class__ = stock.__class__ = ByLength
    for tokens in (TOKENS.repeat(1, 3)[:, :prompt], TOKENS):
        assert_same(generate(patch(model), tokens, 5), generate(stock, tokens, 5))
    assert replays(model) == 0


def test_a_rope_that_reads_its_positions_takes_the_ordinary_path():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    assert_same(*map(generate, pair(rope_parameters=rope, max_position_embeddings=24)))


@pytest.mark.parametrize(
    "options", [{"output_hidden_states": True}, {"prompt_lookup_num_tokens": 3}, {"prefill_chunk_size": 1}], ids=str
)
def test_other_ways_to_generate(options):
    model, stock = pair()
    ours, theirs = (generate(each, TOKENS[:1], attention_mask=None, **options) for each in (model, stock))
    assert_same(ours, theirs)
    torch.testing.assert_close(ours.hidden_states, theirs.hidden_states, rtol=1e-4, atol=1e-4)


def test_a_model_that_also_sees_images_replays_its_text():
    vision = dict(hidden_size=64, intermediate_size=32, num_hidden_layers=1, num_attention_heads=4)
    config = transformers.LlavaConfig(
        text_config={"model_type": "llama", **SIZES},
        vision_config={"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4, **vision},
        image_token_id=63,
    )
    stock, tokens = randomised(transformers.LlavaForConditionalGeneration(config)), TOKENS % 63
    model, tokens[:, 4:8] = patched_copy(stock), 63
    for images in torch.randn(2, 2, 3, 8, 8, generator=torch.Generator().manual_seed(0)):
        assert_same(generate(model, tokens, pixel_values=images), generate(stock, tokens, pixel_values=images))
    assert replays(model) == 2 * 23 - 2 * 4  # all steps but the first four in each of two rooms


def test_an_assistant_replays_its_drafts():
    def run(model, assistant):
        assistant.generation_config.assistant_confidence_threshold = 0
        assistant.model.norm.weight.data[:8] *= 0.5
        return generate(model, TOKENS[:1], attention_mask=None, assistant_model=assistant)

    (model, stock), (assistant, stock_assistant) = pair(), pair()
    assert_same(run(model, assistant), run(stock, stock_assistant))
    assert replays(assistant) > 10


def test_autocast_and_inference_mode_get_their_own_graphs():
    model, stock = pair()
    with torch.inference_mode():
        assert_same(generate(model), generate(stock))
    with torch.autocast("cpu"):
        found, expected = (generate(each)[CACHE].layers[0] for each in (model, stock))
    assert (found.keys.dtype, found.values.dtype) == (expected.keys.dtype, expected.values.dtype)
    assert_same(generate(model), generate(stock))


def test_threads_may_share_a_model():
    (model, stock), found = pair(), {}
    prompts = [TOKENS.roll(shift, 1) for shift in range(3)]
    threads = [threading.Thread(target=lambda n=n: found.update({n: generate(model, prompts[n])})) for n in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, prompt in enumerate(prompts):
        assert_same(found[number], generate(stock, prompt))


def test_graphs_are_not_copied_saved_or_left_behind():
    model, stock = pair()
    generate(model)
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    for other in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert replays(other) == 0
        assert_same(generate(other), generate(stock))
    assert vars(unpatch(model)).keys() == vars(stock).keys()


@pytest.mark.parametrize("moves", [False, True])
def test_graphs_keep_no_weights_alive(moves):
    model, _ = pair()
    generate(model)
    gc.collect()
    weight = weakref.ref(model.lm_head.weight.untyped_storage())
    gc.disable()
    try:
        model = model.to(torch.float16) if moves else None
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.slow
def test_memory_stays_level_over_a_thousand_prompts(monkeypatch):
    monkeypatch.undo()
    (model, _), sizes = pair(), []
    for number, length in enumerate(torch.randperm(1000, generator=torch.Generator().manual_seed(0)).tolist()):
        model.generate(torch.ones(1, length + 1, dtype=torch.long), max_new_tokens=6, do_sample=False)
        if number in (299, 999):
            gc.collect()
            sizes.append(psutil.Process().memory_info().rss)
    assert sizes[1] - sizes[0] < 16 << 20 and replays(model) > 4000


@pytest.mark.slow
def test_every_causal_family_that_generates():
    checked, replayed, wrong = 0, 0, {}
    for family in CAUSAL:
        try:
            expected = generate(stock := tiny(family), TOKENS[:, :6] + 3, 20, eos_token_id=None)
        except Exception:
            continue
        found = generate(model := patched_copy(stock), TOKENS[:, :6] + 3, 20, eos_token_id=None)
        checked, replayed = checked + 1, replayed + bool(replays(model))
        for ours, theirs in zip(found.logits, expected.logits, strict=True):
            if not (ours - theirs).abs().max() <= 1e-3 * theirs.abs().max():
                wrong[family] = float((ours - theirs).abs().max())
    print(f"{checked} families were checked, and {replayed} replay their steps")
    assert not wrong and replayed > 0.5 * checked
