"""`hpex-hidet tune` and `hpex-hidet cache build`."""
# ruff: noqa: F811  (the fixtures are imported)

import json
import os
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
import torch

from helpers import recorded
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli import workloads
from hpex_hidet._runtime import cache, card, events
from hpex_hidet.tuning import _recordings, _store
from places import STORED
from test_cli import COMMAND, command, on_the_cpu  # noqa: F401
from tuning_helpers import own_results, store  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_results")
RECORDING = STORED / "recording_1.json"
NO_TIME = "--budget", "1e-9"
PROGRAM = """
import os, torch
from hpex_hidet import functional

def call(times):
    for _ in range(times):
        functional.rms_norm(torch.ones(40, 64), (64,))

torch.set_num_threads(1)
call(2)
if os.fork():
    os.wait()
call(3)
os._exit(7)
"""


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tune conv", "there is no op 'conv'"),
        ("tune --budget -1", "above 0, got '-1'"),
        ("tune --budget nan", "above 0, got 'nan'"),
        ("tune rope -- true", "only one of"),
        ("tune --", "expected a script"),
        ("tune -- no-such-program", "cannot run 'no-such-program'"),
        ("tune --list --retune", "stand alone"),
        ("tune --shape 4,4", "--shape needs an OP"),
        ("tune rope --shape 4,0", "expected sizes from 1"),
        ("tune rope --shape 4,4", "rope cannot take --shape 4,4: it takes batch, heads"),
        ("tune attention --shape 1,4,8,64 --kv-heads 3", "multiple of key's 3 heads"),
        ("tune softmax --shape 4,4 --causal", "is for attention"),
        ("tune softmax --dtype float32", "need --shape"),
        ("tune --save-recording calls.json", "needs `-- COMMAND`"),
        ("tune --save-recording /no/such/calls.json -- true", "cannot write /no/such/calls.json"),
        ("tune --recording /no/such.json", "/no/such.json: No such file"),
        *(
            (f"tune softmax --shape {shape}", "no separators of thousands")
            for shape in ("4,096x512", "1,024", "4,100x8")
        ),
        ("tune --import /no/such.json", "/no/such.json: No such file"),
        ("tune --export /no/such/file.json", "/no/such/file.json: No such file"),
        ("cache build", "takes either"),
        ("cache clear -- true", "takes either"),
    ],
)
def test_a_mistake_is_named(command, line, message):
    status, output, errors = command(*line.split())
    assert (status, output) == (2, "") and message in errors


def test_the_emulator_and_an_unwritable_cache_are_refused_before_the_program_runs(command, own_results, monkeypatch):
    own_results.write_text("a file where the folder should be")
    assert "set HPEX_HIDET_CACHE to a writable folder" in command("tune", "--", "no-such-program")[2]
    monkeypatch.setenv("HPEX_HIDET_BACKEND", "emulator")
    assert "the emulator's time says nothing" in command("tune", "rope")[2]


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        ("rms_norm --shape 8x64 --shape [99,64] --dtype Float16", "rms_norm_backward  [99, 64] float16"),
        ("softmax --shape 8,64", "softmax_backward  [8, 64] bfloat16"),
        ("rope --shape 1,2,8,64", "[1, 2, 8, 64] bfloat16, backward"),
        ("attention --shape 2,4,1,64 --keys 99 --kv-heads 2", "attention_decode  [2, 4, 1, 64] on [2, 2, 99, 64]"),
        (
            "attention_training --shape 1,2,8,64 --causal",
            "attention_backward  [1, 2, 8, 64] on [1, 2, 8, 64] bfloat16, c",
        ),
        ("optimizers --shape 30,40", "adamw_with_remainder, 1,200 bfloat16"),
    ],
)
def test_shape_flags_make_the_cases(command, line, wanted):
    status, output, _ = command("tune", *line.split(), *NO_TIME)
    assert status == 0 and wanted in output


@pytest.mark.slow
@pytest.mark.parametrize("op", ALL_CASES)
def test_each_op_has_presets(op):
    jobs = workloads.of_benchmarks([op], "new")
    has_choices = op != "delayed_scaling" or card.is_gpu()  # its CPU kernels have one schedule
    assert len(jobs) > 1 and all(job.is_wanted("new") == has_choices for job in jobs)


def test_every_process_of_a_program_is_recorded_however_it_ends(command, tmp_path):
    (program := tmp_path / "train.py").write_text(PROGRAM)
    status, output, errors = command(
        "tune", *NO_TIME, "--save-recording", tmp_path / "calls.json", "--", program, "--list"
    )
    assert status == 1 and "ended with status 7" in errors
    assert output.splitlines()[2].split()[:5] == ["rms_norm", "[40,", "64]", "float32", "8"]
    assert [job.calls for job in _recordings.load(tmp_path / "calls.json", torch.device("cpu"), "new")] == [8]


def test_a_program_that_calls_no_kernel_is_a_failure(command):
    assert command("tune", "--", "true")[:2] == (1, "No kernel was called, so there is nothing to tune.\n")


def test_the_first_format_of_recordings_still_builds(command, own_results):
    rope, sgd = _recordings.load(RECORDING, torch.device("cpu"), "new")
    assert (rope.calls, sgd.calls, sgd.label) == (30, 2, "sgd, 1,024 float32 in 2 tensors")
    assert rope.subject.call.replay.scratch("cpu").call["position_ids"].tolist() == [4, 0, 2]

    own_results.with_name("kernels").unlink()
    store(sgd, sgd.space[1])
    assert command("cache", "build", "--recording", RECORDING)[0] == 0 and len(cache.entries()) == 3
    with recorded(events.Compiled) as compiled:
        assert [job.subject.workbench().check(number) for job, number in ((rope, 0), (sgd, 1))] == [None, None]
    assert not compiled


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"halves"', '"x); abort("', "no op takes"),
        ('"rope"', '"__class__"', "there is no op"),
        ("[384, 64, 128, 1]", "[-384, 64, 128, 1]", "expected a count"),
        ("[5, 64]", "[2, 64]", "position_ids must be rows"),
        ('"values": "', '"values": "AAAA', "decompressing"),
        ("[0.01]", "[]", "do not fit the rule"),
        ('"calls"', '"cells"', "no list of 'calls'"),
        ('"version": 1', '"version": 2', "newer format 2"),
    ],
)
def test_a_bad_recording_is_refused(command, tmp_path, old, new, cause):
    (file := tmp_path / "calls.json").write_text(RECORDING.read_text().replace(old, new))
    status, _, errors = command("tune", "--recording", file)
    assert status == 2 and cause in errors


def test_results_are_listed_exported_and_imported(command, own_results, tmp_path):
    job = _recordings.load(RECORDING, torch.device("cpu"), "new")[1]
    store(job, job.space[1])
    assert command("tune", "--list")[1].splitlines()[2].endswith("2.00")
    assert command("tune", "--export", file := tmp_path / "results.json")[1] == f"Exported 1 result to {file}\n"
    next(own_results.glob("*/*")).unlink()
    assert command("tune", "--import", file)[:2] == (0, f"Imported 1 result from {file}\n")
    status, _, errors = command("tune", "--import", RECORDING.with_name("tuning_results_1.json"))
    assert status == 1 and "from another device: NVIDIA H100" in errors


def start_tuning(*words):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL, "text": True}
    heed_ctrl_c = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    return subprocess.Popen([*COMMAND, "tune", *map(str, words)], process_group=0, preexec_fn=heed_ctrl_c, **pipes)


@pytest.mark.slow
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_a_run_that_is_ended_resumes(ending):
    with start_tuning("--recording", RECORDING) as run:
        while not (finished := _store.everything()):
            assert run.poll() is None
            time.sleep(0.02)
        os.killpg(run.pid, ending)
        assert ending == signal.SIGKILL or ("1 unfinished" in run.stdout.read() and run.wait() == 130)
    assert "1 already stored" in start_tuning("--recording", RECORDING).communicate()[0]
    assert len(_store.everything()) == 2 and finished[0] in _store.everything()


@pytest.mark.slow
def test_four_runs_at_once_lose_no_result():
    runs = [start_tuning("softmax", "--shape", "4,64", "--shape", f"{8 << n},64") for n in range(4)]
    assert [run.communicate() and run.returncode for run in runs] == [0] * 4
    assert len(_store.everything()) == 2 * 5


@pytest.mark.slow
def test_the_ranks_of_a_gaudi_program_are_recorded(command, tmp_path):
    (program := tmp_path / "train.py").write_text(
        "import torch, habana_frameworks.torch.hpex.normalization as n\n"
        "n.FusedRMSNorm.apply(torch.ones(4, 64, device='hpu'), torch.ones(64, device='hpu'), 1e-6)\n"
    )
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    program = *COMMAND, "run", *launcher, "--nproc-per-node=2", program
    assert command("tune", "--save-recording", tmp_path / "calls.json", "--", *program)[0] == 0
    assert [call["count"] for call in json.loads((tmp_path / "calls.json").read_text())["calls"]] == [2]
    assert len(_store.everything()) == 1
