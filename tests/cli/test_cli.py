"""The `hpex-hidet` command, but for `demo`."""

import dataclasses
import json
import os
import signal
import subprocess
import sys
from functools import partial

import pytest
import torch

import hpex_hidet
from hpex_hidet._bench import machine, suites
from hpex_hidet._bench.result import Result
from hpex_hidet._cases.case import labelled
from hpex_hidet._cli import check, info, main
from hpex_hidet._ops.rms_norm import cases as rms_norm
from hpex_hidet._runtime import cache, plans
from hpex_hidet._runtime.isolation import Finding, Task, run_tasks
from hpex_hidet._runtime.program import Program

CPU = torch.device("cpu")
COMMAND = [sys.executable, "-m", "hpex_hidet"]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with plans.override():  # forgets the devices that a test's variables chose
        yield


@pytest.fixture
def command(capsys):
    """Runs a command line in this process. Gives its status, output and errors."""

    def run(*words):
        try:
            status = main([str(word) for word in words])
        except SystemExit as exit:
            status = exit.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_CACHE", str(tmp_path / "cache"))
    return cache.folder()


def test_version(command):
    assert command("--version") == (0, f"hpex-hidet {hpex_hidet.__version__}\n", "")


def test_the_subcommands_are_exactly_these(command):
    status, _, errors = command("train")
    assert status == 2
    assert "(choose from demo, info, check, bench, tune, cache, run, enable, disable)" in errors.replace("'", "")


@pytest.mark.parametrize(
    ("words", "variables", "status", "message"),
    [
        (["check", "norm"], {}, 2, "no op 'norm'; choose from activation, attention, attention_training"),
        (["bench", "norm"], {}, 2, "host, wrapped, model"),
        (["bench"], {"HPEX_HIDET_BACKEND": "emulator"}, 2, "the emulator's time"),
        (["info"], {"HPEX_HIDET_BACKEND": "gpu"}, 2, "HPEX_HIDET_BACKEND must be one of"),
        (["check"], {"HPEX_HIDET_BACKEND": "emulator", "HPEX_HIDET_ARCH": "sm_70"}, 2, "HPEX_HIDET_ARCH"),
        (["check"], {"HPEX_HIDET_STRICT": "maybe"}, 2, "HPEX_HIDET_STRICT"),
        (["check"], {"CXX": "/no/such/compiler"}, 1, "Install g++"),
        (["check"], {"CXX": "false"}, 1, "`false` failed"),
    ],
)
def test_a_mistake_gets_one_line(words, variables, status, message, command, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    actual_status, output, errors = command(*words)
    assert (actual_status, output, errors.count("\n")) == (status, "", 1)
    assert message in errors


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    result = subprocess.run([*COMMAND, "cache"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (128 + signal.SIGPIPE, b"")


def test_ctrl_c_is_quiet_and_ends_the_child_too():
    restore_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job inherits it ignored
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    environment = {**os.environ, "PYTHONUNBUFFERED": "1"}
    with subprocess.Popen(
        [*COMMAND, "check", "rms_norm", "attention"], env=environment, preexec_fn=restore_ctrl_c, **pipes
    ) as process:
        assert process.stdout.readline().startswith(b"Checking")
        assert process.stdout.readline().startswith(b"ok")
        process.send_signal(signal.SIGINT)
        _, errors = process.communicate(timeout=60)  # returns only when no child holds the pipes
    assert process.returncode == 128 + signal.SIGINT
    assert b"Traceback" not in errors


def test_info_names_the_device_compilers_and_cache(command, own_cache):
    status, output, _ = command("info")
    assert status == 0
    assert all(word in output for word in (str(plans.device_for(CPU).target), "NVRTC", str(own_cache)))
    assert not own_cache.exists()


def test_info_says_how_to_get_what_is_missing(command, own_cache, monkeypatch):
    def absent(name):
        raise info.metadata.PackageNotFoundError(name)

    own_cache.parent.write_text("a file where the folder should be")
    monkeypatch.setenv("CXX", "/no/such/compiler")
    monkeypatch.setattr(info.metadata, "version", absent)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    status, output, _ = command("info")
    assert status == 0
    for advice in ("apt install g++", "pip install hidet==0.6.1", "set HPEX_HIDET_CACHE", "fall back to plain PyTorch"):
        assert advice in output


def test_check_passes_a_sound_op(command, monkeypatch):
    tasks_for = check.tasks_for
    monkeypatch.setattr(check, "tasks_for", lambda *arguments: tasks_for(*arguments)[:2])
    monkeypatch.setenv("HPEX_HIDET_BACKEND", "emulator")
    status, output, _ = command("check", "softmax")
    assert (status, output.splitlines()[-1]) == (0, "2 of 2 passed")
    assert "on emulator sm_90" in output
    assert output.count("ok      softmax: ") == 2


def test_one_failure_never_hides_the_rest(command, monkeypatch):
    works = [partial(int, "x"), os.abort, partial(sys.exit, 3), signal.pause, partial(Finding, "passed")]
    tasks = [Task("planted", work, 0.5 if work is signal.pause else 60) for work in works]
    monkeypatch.setattr(check, "tasks_for", lambda *arguments: tasks)
    status, output, _ = command("check")
    assert status == 1
    assert output.splitlines()[1:] == [
        "FAILED  planted (ValueError: invalid literal for int() with base 10: 'x')",
        "CRASHED planted (Aborted)",
        "CRASHED planted (exit status 3)",
        "HUNG    planted (no result in 0.5 s)",
        "ok      planted ()",
        "1 of 5 passed",
    ]


def own_process(status):
    return Finding(status, data=os.getpid())


def test_a_process_is_reused_until_a_task_fails_in_it():
    tasks = [Task("", partial(own_process, status), 60) for status in ("passed", "failed", "passed")]
    first, second, third = (outcome.data for outcome in run_tasks(tasks))
    assert first == second != third


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize(
    ("function", "detail"),
    [
        (lambda x, gamma: rms_norm.fused(x, gamma) * 1.001, "output: error"),
        (lambda x, gamma: rms_norm.fused(x, gamma) + (x - x.detach()), "gradient of argument 0: error"),
        (lambda x, gamma: rms_norm.fused(x.double(), gamma.double()).float(), "rms_norm ran in plain PyTorch"),
        (rms_norm.plain, "no kernel ran"),
    ],
)
def test_only_a_right_result_from_a_kernel_passes(function, detail, monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    finding = check.check_sample(
        dataclasses.replace(labelled(rms_norm.SAMPLES, "[3, 19, 576] fp32"), function=function), CPU
    )
    assert finding.status == "failed"
    assert finding.detail.startswith(detail)


def test_check_also_tries_the_backward_pass_with_atomics():
    def wrong_by_default(x, gamma):
        return rms_norm.fused(x, gamma) + (0 if torch.are_deterministic_algorithms_enabled() else x - x.detach())

    with plans.override(host=plans.emulator("sm_90")):
        finding = check.check_sample(
            dataclasses.replace(labelled(rms_norm.SAMPLES, "[3, 19, 576] fp32"), function=wrong_by_default), CPU
        )
    assert finding.detail.startswith("gradient of argument 0: error")


def test_bench_prints_tables_and_writes_json(tmp_path):
    file, environment = tmp_path / "host.json", {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(
        [*COMMAND, "bench", "host", "--json", file], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("Hardware: ")
    assert all(text in result.stdout for text in ("malloc keeps freed memory", "| FusedRMSNorm.apply", "Geometric"))
    assert "host:" in result.stderr
    peers = [peer for case in json.loads(file.read_text())["results"] for peer in case["peers"]]
    assert peers == ["eager", "fused=True", "foreach", "F.rms_norm", "F.rms_norm"]


@pytest.mark.parametrize("file", ["missing/figures.json", "."])
def test_bench_refuses_an_unwritable_file_before_it_starts(file, command, tmp_path):
    status, output, errors = command("bench", "--json", tmp_path / file)
    assert (status, output) == (2, "")
    assert "cannot write" in errors


def test_bench_model_says_that_it_needs_transformers(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for module in ("whole_model", "models"):
        monkeypatch.delitem(sys.modules, f"hpex_hidet._cases.{module}", raising=False)
        monkeypatch.delattr(f"hpex_hidet._cases.{module}", raising=False)
    status, output, errors = command("bench", "host", "model")
    assert (status, output) == (2, "")
    assert "pip install transformers" in errors


def test_bench_fails_if_our_result_is_wrong(command, monkeypatch):
    monkeypatch.setattr(machine, "prepare", machine.describe)  # leaves malloc alone
    monkeypatch.setattr(suites, "jobs", lambda name, device: [partial(Result, "Group", "case", failure="it is off")])
    status, output, _ = command("bench", "rope")
    assert status == 1
    assert "FAILED, case: it is off" in output


def test_an_absent_cache_lists_and_clears(command, own_cache):
    assert command("cache") == (0, f"0 programs, 0 KiB in {own_cache}\n", "")
    assert command("cache", "clear")[0] == 0
    assert not own_cache.exists()


def test_cache_lists_and_clears_only_its_own_files_even_damaged(command, own_cache):
    cache.write(f"rope-cuda-sm_90-{'0' * 24}", Program("", [], [], os.urandom(4096)), "")
    (own_cache / f"rms_norm-cpu-avx512_bf16-{'1' * 24}.zip").write_text("damaged")
    (own_cache / f"{'2' * 32}.draft").write_text("left by a killed process")
    foreign = {own_cache / "photos.zip", own_cache / "letter.draft"}
    for file in foreign:
        file.write_text("not ours")

    rows = [line.split() for line in command("cache")[1].splitlines()]
    assert rows[2:4] == [
        ["rms_norm", "cpu", "avx512_bf16", "1", "0", "KiB"],
        ["rope", "cuda", "sm_90", "1", "4", "KiB"],
    ]
    assert rows[-1] == ["2", "programs,", "4", "KiB", "in", str(own_cache)]
    assert command("cache", "clear")[:2] == (0, f"Removed 2 programs, 4 KiB from {own_cache}\n")
    assert set(own_cache.iterdir()) == foreign
