"""On a GPU, `patch` keeps whichever is faster of our kernel and what the model had. The times here are planted."""

import copy
import time

import pytest
import torch
import transformers
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, flash_attention_mask
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from helpers import recorded
from hpex_hidet import tuning
from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._cli import info
from hpex_hidet._runtime import cpu, events, plans, verdicts
from hpex_hidet.integrations.transformers import _linear, _race, patch
from stand_in_card import Card, our_warnings
from tiny_models import TOKENS, build

ALL = {"rms_norm", "rope", "attention", "activation"}
LONG = torch.randint(1, 64, (2, 24), generator=torch.Generator().manual_seed(0))
PACKED = torch.cat([torch.arange(9), torch.arange(15)])[None]


class FastCard(cpu.Cpu):
    """The CPU's kernels in a GPU's place, as they compile sooner than the emulator's."""

    driver, is_hardware = "no driver", True


@pytest.fixture(autouse=True)
def torchs_products(monkeypatch):
    """As on a GPU, where they are not timed."""
    monkeypatch.setattr(_linear, "beats_torch", lambda device, dtype: False)


@pytest.fixture
def races(start_process, monkeypatch):
    """Starts a process in which our kernels win the named ops and lose the others. Gives the races that are run."""
    real_times, run = _race._times_of, []
    monkeypatch.setattr(_race, "_is_unopposed", lambda device: plans.is_observed())

    def start(*winners):
        def times(race, *arguments, **options):
            run.append(race.name)
            assert all(isinstance(seconds, float) for seconds in real_times(race, *arguments, **options))
            return [1.0, 2.0] if race.name in winners else [2.0, 1.0]

        run.clear()
        monkeypatch.setattr(_race, "_times_of", times)
        monkeypatch.setattr(_race, "_ROUNDS", 1)
        start_process(FastCard(cpu.host_arch()))
        return run

    return start


def kernels_of(model, tokens=TOKENS, **options):
    """Those of a second call, in which nothing is timed."""
    with torch.no_grad():
        model(tokens, **options)
        with recorded(events.Launched) as launches:
            model(tokens, **options)
    return {launch.build.kernel.family for launch in launches}


def test_each_kind_of_call_is_timed_once_for_all_processes(races):
    model = patch(build("llama"))
    for expected in (sorted(ALL), []):
        run = races("rms_norm", "rope", "activation")
        with our_warnings() as said:
            assert kernels_of(model) == kernels_of(model, TOKENS[:, :11]) == ALL - {"attention"}
        assert sorted(run) == expected
        assert len(said) == 1 and "keeps the model's own attention" in said[0]
    kernels_of(model, LONG)
    assert sorted(run) == sorted(ALL)


def test_a_slow_kernel_loses_by_the_clock(start_process):
    stock, card = build("llama"), start_process(Card(fault="slow", is_hardware=True))
    model = patch(copy.deepcopy(stock))
    with our_warnings() as said, torch.no_grad():
        assert not kernels_of(model)
        assert torch.equal(model(TOKENS).logits, stock(TOKENS).logits)
    assert len(said) == len(ALL)
    assert {verdict.name for verdict in verdicts.stored(card) if verdict.test == "race"} == ALL
    assert "stock: attention, against sdpa, up to 2 x 16 queries on 16 keys" in info.text()


def test_a_slow_stock_op_loses_by_the_clock(start_process, monkeypatch):
    monkeypatch.setattr(_race, "_is_unopposed", lambda device: False)
    start_process(FastCard(cpu.host_arch()))
    model = patch(build("llama"))
    stock_forward = (norm := type(model.model.norm)).stock_forward
    monkeypatch.setattr(norm, "stock_forward", lambda *arguments: (time.sleep(0.05), stock_forward(*arguments))[1])
    with our_warnings():
        assert "rms_norm" in kernels_of(model)


def test_deterministic_mode_strict_mode_and_tools_time_nothing(races, monkeypatch):
    model, run = patch(build("llama")), races()
    with deterministic_mode(True):
        assert kernels_of(model) == ALL
    with tuning.force():
        assert kernels_of(model) == ALL
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    assert kernels_of(model) == ALL and not run


def test_a_gpu_without_kernels_runs_the_stock_model(start_process):
    stock = build("llama")
    start_process("NVRTC 13.0 cannot compile for this GPU, an sm_130")
    with our_warnings() as said, torch.no_grad():
        assert torch.equal(patch(copy.deepcopy(stock))(TOKENS).logits, stock(TOKENS).logits)
    assert len(said) == 1 and "sm_130" in said[0]


def padding(*gaps):
    mask = torch.ones_like(LONG)
    for gap in gaps:
        mask[1, gap] = 0
    return mask


CALLS = {
    "plain": {},
    "padded on the left": {"attention_mask": padding(slice(5))},
    "padded on the right": {"attention_mask": padding(slice(20, None))},
    "with a gap": {"attention_mask": padding(slice(3), slice(8, 11))},
    "packed": {"position_ids": PACKED.expand(2, -1), "use_cache": False},
}


@pytest.mark.parametrize("window", [None, 6])
@pytest.mark.parametrize("call", CALLS)
def test_where_stock_wins_the_result_is_the_stock_models(call, window, races):
    stock = build("mistral", sliding_window=window)
    races()
    with our_warnings(), torch.no_grad():
        assert torch.equal(patch(copy.deepcopy(stock))(LONG, **CALLS[call]).logits, stock(LONG, **CALLS[call]).logits)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_either_winner_honours_boundaries_and_generates_alike(attention, races, monkeypatch):
    results, model = [], patch(build("llama", attention))
    for winners in ((), ALL):
        races(*winners)
        monkeypatch.setattr(verdicts, "find", lambda device, key: None)
        with our_warnings(), torch.no_grad():
            packed = model(LONG[:1], cu_seq_lens_q=torch.tensor([0, 9, 24])).logits
            tokens = model.generate(LONG, attention_mask=padding(slice(5)), max_new_tokens=3, do_sample=False)
        results.append((packed, tokens))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("winners", [(), ALL])
def test_a_race_leaves_dropout_and_checkpointing_alone(winners, reentrant, races):
    def gradients(model):
        torch.manual_seed(0)
        model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    plain = patch(build("llama", attention_dropout=0.5).train())
    (checkpointed := copy.deepcopy(plain)).gradient_checkpointing_enable({"use_reentrant": reentrant})
    run = races(*winners)
    with our_warnings():
        during_races = gradients(checkpointed)
        assert run.count("attention") == 1
        torch.testing.assert_close(during_races, gradients(plain))


@pytest.fixture
def flash(monkeypatch):
    """A model that has a FlashAttention, which is a plain one under that contract. Also gives each mask that it got."""
    masks = []

    def attend(module, query, key, value, mask, scaling, position_ids, **options):
        assert module.config._attn_implementation == "flash_attention_3"
        masks.append(mask)
        visible = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril(key.shape[2] - query.shape[2])
        if mask is not None:
            visible = visible & mask[:, None, None].bool()
        elif len(query) == 1:
            sequence = (position_ids[0] == 0).cumsum(0)
            visible = visible & (sequence[:, None] == sequence)
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(query, key, value, visible, scale=scaling, enable_gqa=True).transpose(1, 2), None

    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_3", attend)
    monkeypatch.setitem(ALL_MASK_ATTENTION_FUNCTIONS._global_mapping, "flash_attention_3", flash_attention_mask)
    model = build("llama")
    model.config._attn_implementation = "flash_attention_3"
    return model, masks


@pytest.mark.parametrize("winners", [(), ALL])
def test_flash_attention_is_the_rival_if_the_model_had_it(winners, flash, races):
    stock, masks = flash
    races(*winners)
    model, mask = patch(copy.deepcopy(stock)), padding(slice(5))
    with our_warnings(), torch.no_grad():
        ours = model(LONG, attention_mask=mask).logits
        assert masks and all(torch.equal(seen, mask.bool()) for seen in masks)
        torch.testing.assert_close(ours[mask.bool()], stock(LONG, attention_mask=mask).logits[mask.bool()])
        # It keeps packed sequences apart with a cache too, which "sdpa" does not.
        torch.testing.assert_close(*(one(LONG[:1], position_ids=PACKED).logits for one in (model, stock)))


def test_a_compiled_model_on_a_gpu_is_the_stock_one(monkeypatch):
    stock = build("mistral", sliding_window=6)
    monkeypatch.setattr(_race, "_compiles_stock", lambda is_gpu: True)
    torch.compiler.reset()
    model = torch.compile(patch(copy.deepcopy(stock)), backend="aot_eager", fullgraph=True)
    with recorded(events.Launched) as launches, torch.no_grad():
        torch.testing.assert_close(model(LONG, use_cache=False).logits, stock(LONG).logits)
    torch.compiler.reset()
    assert not launches


def test_a_model_that_asked_for_our_attention_gets_it(races):
    run = races()
    assert kernels_of(build("llama", "hpex_hidet", transformers.AutoModelForCausalLM)) == {"attention"} and not run
