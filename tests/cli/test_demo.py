"""The `demo` command, and the whole-model workloads of `bench`, at small sizes."""

import argparse
import re
import sys

import pytest
import tokenizers
import torch
import transformers

from helpers import recorded, run_python
from hpex_hidet._cases import models, whole_model
from hpex_hidet._cli import demo
from hpex_hidet._cli.demo import generation, tiny_llama, training
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import events
from tiny_models import SIZES, build

SMALL = tiny_llama.Size(layers=2, heads=4, kv_heads=2, head=16, mlp=32, vocabulary=64)
WORDS = [f"w{index}" for index in range(SIZES["vocab_size"])]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    for name in ("SIZE", "EMULATED_SIZE"):
        monkeypatch.setattr(tiny_llama, name, SMALL)
    monkeypatch.setattr(generation, "_PROMPT_TOKENS", 24)
    for name in ("_TOKENS", "_PRETRAINED_TOKENS"):
        monkeypatch.setattr(training, name, 24)


def run_demo(*command_line):
    demo.add_arguments(parser := argparse.ArgumentParser())
    return demo.run(parser.parse_args(map(str, command_line)))


def errors_in(output):
    return [float(error) for error in re.search(r"Error against \w+ +(\S+) +(\S+)", output).groups()]


def save(folder, family):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    model = build(family)
    model.save_pretrained(folder)
    return model


def test_the_built_in_model_runs_on_our_kernels(backend, capsys):
    if backend == "cpu" and torch.cuda.is_available():
        pytest.skip("the demo takes the GPU")
    with recorded(events.Launched) as launches:
        assert run_demo("--tokens", 2, "--dtype", "float32") == 0
    output = capsys.readouterr().out
    assert {launch.build.kernel.family for launch in launches} == {
        "rms_norm",
        "rope",
        "attention",
        "gemm",
        "activation",
    }
    assert "random weights" in output
    pytorch, ours = errors_in(output)
    assert 0 < ours <= 2 * pytorch
    assert len(re.findall(r"\d ms|Tokens a second", output)) == (
        0 if launches[0].build.target.kind == "emulator" else 3
    )


def assert_both_learn_alike(output):
    pytorch, ours = zip(
        *(map(float, pair) for pair in re.findall(r"Loss at step \d +(\S+) +(\S+)", output)), strict=True
    )
    assert ours == pytest.approx(pytorch, abs=2e-5) and ours[-1] < ours[0]


def test_the_built_in_model_trains_on_our_kernels(backend, capsys):
    with recorded(events.Launched) as launches:
        assert run_demo("--train", "--dtype", "float32") == 0
    assert {launch.build.kernel.family for launch in launches} == {
        "rms_norm",
        "rope",
        "attention",
        "gemm",
        "activation",
        "cross_entropy",
        "multi_tensor",
    }
    assert_both_learn_alike(capsys.readouterr().out)


def test_a_pretrained_model_trains(tmp_path, capsys):
    save(tmp_path, "llama")
    assert run_demo("--train", "--model", tmp_path, "--prompt", "w5 w6 w7", "--dtype", "float32") == 0
    assert_both_learn_alike(capsys.readouterr().out)


def test_the_cache_gives_the_logits_of_the_whole_text():
    model, tokens = tiny_llama.TinyLlama(SMALL, 8).double(), torch.arange(8)[None]
    _, cache = model(tiny_llama.PYTORCH, tokens[:, :-1], None)
    cached, _ = model(tiny_llama.PYTORCH, tokens[:, -1:], cache)
    torch.testing.assert_close(cached, model(tiny_llama.PYTORCH, tokens, None)[0])


def test_a_pretrained_model_writes_what_generate_does(tmp_path, capsys):
    tokens = save(tmp_path, "llama").generate(torch.tensor([[5, 6, 7]]), max_new_tokens=4, do_sample=False)
    assert run_demo("--model", tmp_path, "--prompt", "w5 w6 w7", "--tokens", 4, "--dtype", "float32") == 0
    output = capsys.readouterr().out
    assert output.count(f" writes:\n{' '.join(WORDS[token] for token in tokens[0, 3:])}\n") == 2
    assert re.search(r"Tokens a second +[\d.]+ +[\d.]+ ", output)
    pytorch, ours = errors_in(output)
    assert ours <= 2 * pytorch


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        (["--tokens", 0], "--tokens must be at least 1"),
        (["--prompt", "Hello"], "--prompt needs --model"),
        (["--train", "--tokens", 3], "generates none"),
        (["--train", "--dtype", "float16"], "got float16"),
    ],
)
def test_bad_flags(command_line, message):
    with pytest.raises(UsageError, match=message):
        run_demo(*command_line)


def test_bad_models(tmp_path):
    with pytest.raises(UsageError, match="cannot load the model"):
        run_demo("--model", tmp_path / "missing")
    with pytest.raises(UsageError, match="cannot load the model"):
        run_demo("--model", tmp_path)
    save(tmp_path / "llama", "llama")
    with pytest.raises(UsageError, match="at least one token"):
        run_demo("--model", tmp_path / "llama", "--prompt", "")


def test_a_missing_transformers_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(UsageError, match="pip install -U transformers"):
        run_demo("--model", "any")


@pytest.mark.slow
def test_the_whole_demo_needs_no_transformers():
    result = run_python("""
        import sys
        sys.modules["transformers"] = None
        from hpex_hidet._cli import main
        sys.exit(main(["demo"]))
    """)
    pytorch, ours = errors_in(result.stdout)
    assert ours <= 2 * pytorch


@pytest.fixture
def small_workloads(monkeypatch):
    monkeypatch.setitem(models._SIZES, models.SMALL, (64, 64, 32, 2, 4, 2))
    for name, value in {"_TRAINING_TOKENS": 24, "_PROMPT_TOKENS": 16, "_NEW_TOKENS": 3}.items():
        monkeypatch.setattr(whole_model, name, value)
    return whole_model.small_model(torch.device("cpu"))


@pytest.mark.slow
def test_workloads_repeat_and_only_the_patched_one_is_ours(small_workloads, monkeypatch):
    monkeypatch.setattr(whole_model, "_has_fast_matmul", lambda device, dtype: True)
    workloads = list(small_workloads)
    assert len(workloads) == 10
    for _, _, patched, peers, *_ in workloads:
        for workload in (patched, *peers.values()):
            with recorded(events.Launched) as launches:
                torch.testing.assert_close(workload(), workload())
            assert bool(launches) == (workload is patched)


def test_a_wrong_model_is_never_timed(small_workloads, monkeypatch):
    def broken(model, weights):
        model.model.norm.variance_epsilon = 1.0
        return model

    monkeypatch.setattr(models, "patch", broken)
    with pytest.raises(RuntimeError, match="the patched model errs by"):
        next(small_workloads)
