import re
import runpy
import sys

import pytest
import torch
import transformers

from places import ROOT
from test_demo import WORDS, save

FINE_TUNE = ROOT / "examples" / "fine_tune.py"
TEXT = "\n".join(" ".join(WORDS[start : start + 8]) for start in range(0, 40, 8))


@pytest.fixture
def fine_tune(tmp_path, monkeypatch, capsys):
    save(tmp_path / "model", "llama")

    def run(contents, *flags):
        (tmp_path / "text").write_bytes(contents)
        words = [FINE_TUNE, tmp_path / "text", "--model", tmp_path / "model", "--steps", 8, "--lr", 0.01, *flags]
        monkeypatch.setattr(sys, "argv", list(map(str, words)))
        runpy.run_path(str(FINE_TUNE), run_name="__main__")
        return [float(loss) for loss in re.findall(r"loss ([\d.]+)", capsys.readouterr().out)]

    return run


def test_the_tuned_model_has_learnt_the_text_and_loads_unpatched(fine_tune, tmp_path):
    losses, tokens = fine_tune(TEXT.encode(), "--output", tmp_path / "tuned"), torch.arange(40)[None]
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
    assert tuned(tokens, labels=tokens).loss < losses[0] / 2


def test_a_file_from_windows_reads_like_a_clean_one(fine_tune):
    assert fine_tune(TEXT.replace("\n", "\r\n").encode("utf-8-sig")) == pytest.approx(
        fine_tune(TEXT.encode()), abs=0.01
    )


@pytest.mark.parametrize(("contents", "message"), [(TEXT.encode("utf-16"), "as UTF-8 text"), (b"", "FILE has 0")])
def test_a_file_that_will_not_do_is_named(contents, message, fine_tune, capsys):
    with pytest.raises(SystemExit):
        fine_tune(contents)
    assert message in capsys.readouterr().err
