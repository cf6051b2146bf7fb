"""Unmodified optimum-habana in Gaudi mode. It needs an older transformers, so it gets an environment of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from places import ROOT

pytestmark = pytest.mark.slow

PROGRAMS, VENV = Path(__file__).with_name("optimum_programs"), ROOT / "build" / "optimum-habana"
# Naming torch's version keeps pip from replacing it. optimum-habana needs torchvision, but does not say so.
REQUIREMENTS = [
    f"torch=={torch.__version__.partition('+')[0]}",
    "optimum-habana==1.21.2",
    "huggingface_hub==0.36.2",
    "torchvision",
]


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, timeout=1800, **options)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-6000:]


@pytest.fixture(scope="module")
def scripts():
    """The environment's `bin`. It is kept for later runs, as building it takes minutes."""
    stamp, contents = VENV / "contents.txt", repr((sys.version, REQUIREMENTS, (ROOT / "pyproject.toml").read_text()))
    VENV.parent.mkdir(exist_ok=True)
    with FileLock(VENV.with_suffix(".lock")):
        if not stamp.exists() or stamp.read_text() != contents:
            run(sys.executable, "-m", "venv", VENV)
            run(VENV / "bin" / "python", "-m", "pip", "install", *REQUIREMENTS, "--editable", ROOT)
            stamp.write_text(contents)
    return VENV / "bin"


def findings_of(folder, *command):
    """Runs a program in strict mode, as from a shell in which no environment is activated."""
    search_path = [entry for entry in os.get_exec_path() if not shutil.which("pip", path=entry)]
    variables = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}
    variables |= {"PATH": os.pathsep.join([*search_path, os.defpath]), "HPEX_HIDET_STRICT": "1"}
    run(*command, folder / "findings.pt", cwd=folder, env=variables)
    return torch.load(folder / "findings.pt")


@pytest.fixture(scope="module")
def stock(scripts, tmp_path_factory):
    return findings_of(tmp_path_factory.mktemp("stock"), scripts / "python", PROGRAMS / "stock.py")


@pytest.fixture
def in_gaudi_mode(scripts, tmp_path):
    return lambda *command: findings_of(tmp_path, scripts / "hpex-hidet", "run", *command)


def test_smollm2_generates_what_stock_transformers_does(stock, in_gaudi_mode):
    assert "Paris" in stock["texts"][0]
    for name, way in in_gaudi_mode(PROGRAMS / "generate.py").items():
        assert way["texts"] == stock["texts"] + stock["texts"][::-1], name
        assert {"rms_norm", "rope"} <= way["launches"].keys(), name
        assert any(kernel.startswith("attention") for kernel in way["launches"]) == ("flash" in name), name
        assert (1 <= way["recordings"] <= 4) == ("graphs" in name), name  # a call with no graph would raise


def assert_same_losses(ways, stock):
    for name, way in ways.items():
        assert way["losses"] == pytest.approx(stock["losses"], abs=2e-4), name  # the log has four decimals


def test_the_trainer_runs_on_our_kernels(stock, in_gaudi_mode):
    ways = in_gaudi_mode(PROGRAMS / "train.py")
    smollm2, bfloat16 = ways.pop("SmolLM2"), ways.pop("bfloat16")
    assert_same_losses(ways, stock)
    assert bfloat16["losses"] == pytest.approx(stock["losses"], rel=torch.finfo(torch.bfloat16).eps)
    first, second, third = smollm2["losses"]
    assert first > second > third
    for way in (smollm2, bfloat16):
        kernels = {"rms_norm", "rms_norm_backward", "rope", "attention_backward", "adamw", "clip"}
        assert kernels <= way["launches"].keys()


def test_the_trainer_converts_a_model_and_trains_it_in_fp8(stock, in_gaudi_mode):
    ways = in_gaudi_mode(PROGRAMS / "train_fp8.py")
    interrupted = ways.pop("interrupted")
    whole = interrupted.pop("whole")
    assert all(scales[0] != 1 for scales in whole["scales"])
    for name, way in interrupted.items():
        for part in ("losses", "steps", "scales", "histories"):
            assert way[part] == whole[part], (name, part)
    for name, way in ways.items():
        assert way["losses"] == pytest.approx(stock["fp8 losses"], rel=0.02), name
        assert way["steps"] == [4] * (17 if name == "attention" else 15), name
        assert {"fp8_fitted_cast", "fp8_gemm", "update_scales"} <= way["launches"].keys(), name
    for name in ("checkpointing", "resumed"):
        assert (ways[name]["losses"], ways[name]["scales"]) == (ways["plain"]["losses"], ways["plain"]["scales"]), name


def test_wav2vec2_takes_its_loss_from_our_kernels(stock, in_gaudi_mode):
    findings = in_gaudi_mode(PROGRAMS / "speech.py")
    torch.testing.assert_close(findings["step"], stock["speech"], atol=1e-4, rtol=1e-4)
    assert {"ctc_loss", "ctc_loss_backward"} <= findings["launches"].keys()


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="each rank needs a card")
def test_two_ranks_train_as_one(stock, in_gaudi_mode):
    assert_same_losses(in_gaudi_mode("torchrun", "--standalone", "--nproc-per-node=2", PROGRAMS / "train.py"), stock)


def test_other_architectures_match_stock_transformers(stock, scripts, tmp_path):
    # Unlike `run`, this leaves the environment's pip, which optimum-habana calls at import, off the PATH.
    models = findings_of(tmp_path, scripts / "python", PROGRAMS / "architectures.py")
    logits = {kind: model["logits"] for kind, model in models.items()}
    torch.testing.assert_close(logits, stock["logits"], atol=1e-4, rtol=0)
    assert {kind for kind, model in models.items() if not model["launches"]} <= {"phi", "gpt2", "albert", "vit"}
    assert [models[kind]["launches"]["moe"] for kind in ("mixtral", "qwen2_moe", "qwen3_moe")] == [2, 2, 2]


def test_mixtures_of_experts_have_stock_transformers_gradients(scripts, in_gaudi_mode, tmp_path):
    expected = findings_of(tmp_path, scripts / "python", PROGRAMS / "train_experts.py")
    for kind, found in in_gaudi_mode(PROGRAMS / "train_experts.py").items():
        assert found["launches"]["moe_backward"] == 2, kind
        for part in ("loss", "gradients"):
            torch.testing.assert_close(found[part], expected[kind][part], atol=1e-5, rtol=0)


RAISING = {
    *((family, "generate", "reused") for family in ("gemma3_text", "falcon, alibi")),
    *((family, "generate", "buckets") for family in ("deepseek_v2", "deepseek_v3", "falcon_mamba", "olmo, fused")),
    *(
        (family, "generate", "internal buckets")
        for family in ("deepseek_v2", "falcon, alibi", "mpt", "mamba", "falcon_mamba", "olmo, fused")
    ),
    *(("deepseek_v2", "generate", f"lengths, {way}") for way in ("buckets", "internal buckets")),
    ("deepseek_v3", "training", "plain"),
    *(("deepseek_v2", "by hand", way) for way in ("plain", "flash", "causal")),
    ("persimmon", "by hand", "plain"),
}
"""What optimum-habana cannot do, as its page says."""


def test_text_models_match_stock_transformers_in_every_way(scripts, in_gaudi_mode, tmp_path):
    expected = findings_of(tmp_path, scripts / "python", PROGRAMS / "families.py")
    findings = in_gaudi_mode(PROGRAMS / "families.py")
    for key in [key for key in findings if key[2] == "wrong lengths"]:
        assert "must count the tokens in attention_mask, [9, 12, 4], got [8, 11, 3]" in findings.pop(key), key
    errors = {key: finding for key, finding in findings.items() if isinstance(finding, str)}
    assert errors.keys() == RAISING, errors
    for family, task, way in findings.keys() - RAISING:
        found, reference = findings[family, task, way], expected[family, task, "plain"]
        torch.testing.assert_close(found, reference, atol=2e-4, rtol=0, msg=f"{family}: {task}, {way}")
