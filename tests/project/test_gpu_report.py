"""`make gpu-report`, as far as it can go without a GPU."""

import dataclasses
import json
import os
import pickle
import signal
import subprocess
import sys
from functools import partial
from unittest import mock

import pytest
import torch

from _hpex_kernels.kernel import Target
from helpers import recorded
from hpex_hidet._bench import suites
from hpex_hidet._bench.result import Result, Timing
from hpex_hidet._cases.accuracy import outputs_start_as_nan
from hpex_hidet._cases.case import Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import compiler, events, plans
from hpex_hidet._runtime.isolation import Finding, Outcome, Task
from places import ROOT
from tools.gpu_report import (
    hidet_backend,
    hopper,
    instructions,
    launches,
    ops,
    parts,
    programs,
    sanitizer,
    steps,
    timings,
)
from tools.gpu_report.folder import Folder
from tools.gpu_report.hopper import FAMILIES
from tools.gpu_report.runner import run_phase
from tools.gpu_report.steps import Checklist, Step

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
PASSES = partial(Finding, "passed")


@pytest.fixture
def emulated():
    with plans.override(host=plans.emulator("sm_80")):
        yield


def recorded_checks(folder):
    return {check["label"]: check for check in json.loads((folder / "checks.json").read_text())["checks"]}


def labels_of(some_steps):
    return [task.label for step in some_steps for task in step.tasks]


def every_step(checklist):
    phases = [phase for phase, _ in parts.timetable(parts.PARTS)]
    return [step for phase in phases for batch in phase.batches for step in batch.steps(checklist)]


def run_steps(path, phase, seconds=300):
    folder = Folder(path, is_rehearsal=True)
    with (path / "log.txt").open("a") as log:
        run_phase(phase, folder, log, processes=2, seconds=seconds)
    return folder


def test_a_crash_and_a_hang_cost_one_task_each(tmp_path):
    crash, hang = Task("crash", partial(signal.raise_signal, signal.SIGSEGV), 60), Task("hang", signal.pause, 0.5)
    phase = [Step("A", [crash, Task("after the crash", PASSES, 60)]), Step("B", [hang, Task("after", PASSES, 60)])]
    folder = run_steps(tmp_path, phase)
    statuses = {label: check["status"] for label, check in recorded_checks(tmp_path).items()}
    assert statuses == {"crash": "crashed", "after the crash": "passed", "hang": "hung", "after": "passed"}
    assert not folder.all_is_well
    assert "Segmentation fault" in (tmp_path / "report.md").read_text()
    assert "Timeout" in (tmp_path / "log.txt").read_text()


def test_a_phase_ends_at_its_deadline_and_names_what_it_left(tmp_path):
    folder = run_steps(tmp_path, [Step("A", [Task("endless", signal.pause, 3600), Task("next", PASSES, 60)])], 0.5)
    assert [check["status"] for check in recorded_checks(tmp_path).values()] == ["not run", "not run"]
    assert not folder.all_is_well


def test_a_lost_benchmark_keeps_its_row_and_voids_the_mean(tmp_path):
    folder, timing = Folder(tmp_path, is_rehearsal=False), Timing(1.0, 1.0, 1.0, 3)
    folder.add(steps.BENCHMARKS, Outcome("G: won", "passed", "", [Result("G", "won", timing, {"peer": timing})], 0.0))
    assert (tmp_path / "report.md").read_text().count("1.00x") == 2
    folder.add(steps.BENCHMARKS, Outcome("G: lost", "hung", "no result", None, 0.0))
    assert (tmp_path / "report.md").read_text().count("1.00x") == 1
    results = json.loads((tmp_path / "bench.json").read_text())["results"]
    assert [(result["label"], result["failure"]) for result in results] == [("won", None), ("lost", "hung, no result")]


def test_the_checklist_for_a_gpu_covers_every_sample_schedule_and_benchmark():
    checklist = Checklist(GPU, outcomes := {}, is_hopper=True)
    defaults = labels_of(checklist.default_schedules())
    assert len(set(defaults)) == sum(len(cases.samples) for cases in ALL_CASES.values())
    outcomes[steps.DEFAULTS] = {label: Outcome(label, "passed", "", 9, 0.0) for label in defaults}
    labels = labels_of(checklist.other_schedules())
    assert len(set(labels)) == 2 * len(defaults)
    tried = {(label.partition(":")[0], int(label.rpartition(" ")[2])) for label in labels}
    assert tried == {(op, rank) for op in ALL_CASES for rank in range(1, 9)}
    timed = set(labels_of(checklist.benchmarks()))
    benchmarks = [benchmark for cases in ALL_CASES.values() for benchmark in cases.benchmarks(GPU)]
    assert len(timed) == len(benchmarks) + len(suites.host_benchmarks()) + 1  # and the whole model
    assert pickle.dumps(every_step(checklist))


def test_only_the_last_steps_opt_in_to_sm_90a(monkeypatch):
    monkeypatch.setattr(sanitizer, "executable", lambda: "compute-sanitizer")
    every = every_step(Checklist(GPU, {}, is_hopper=True))
    opted_in = [step.variables == hopper.VARIABLES for step in every]
    assert opted_in == sorted(opted_in)
    assert all(step.variables for step in every if "sm_90a" in step.section)


def test_another_gpu_skips_sm_90a():
    tasks = [task for step in every_step(Checklist(GPU, {}, False)) if "sm_90a" in step.section for task in step.tasks]
    assert {task.work() for task in tasks} == {Finding("skipped", "needs an H100 or H200")}


def test_a_family_that_hangs_is_not_run_again():
    checklist = Checklist(GPU, outcomes := {}, is_hopper=True)
    outcomes[steps.HOPPER_DEFAULTS] = {
        label: Outcome(label, "hung" if label.startswith("FP8 GEMM") else "passed", "", 2, 0.0)
        for label in labels_of(checklist.hopper_defaults())
    }
    assert {label.partition(":")[0] for label in labels_of(checklist.hopper_others())} == {*FAMILIES} - {"FP8 GEMM"}
    (step,) = checklist.hopper_benchmarks()
    skipped = [task.label for task in step.tasks if task.work.func is Finding]
    assert skipped
    assert skipped == [task.label for task in step.tasks if task.label.startswith("FP8 GEMM")]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_sm_90a_serves_each_small_sample(family):
    with plans.override(host=plans.emulator("sm_90a")):
        findings = [hopper.check_schedule(family, n, 0, 2, CPU) for n in range(len(FAMILIES[family].small))]
    assert [finding for finding in findings if finding.status != "passed" or "Hopper" not in finding.detail] == []


def test_the_chosen_parts_share_all_the_time():
    for chosen in (parts.PARTS, ["bench"], ["sm_90a", "basics"]):
        phases, ends = zip(*parts.timetable(chosen), strict=True)
        assert {batch.part for phase in phases for batch in phase.batches} == set(chosen)
        assert (sorted(set(ends)), ends[-1]) == (list(ends), 1)


def test_a_resumed_report_keeps_its_figures_and_its_failures(tmp_path):
    first, timing = Folder(tmp_path, is_rehearsal=False), Timing(1.0, 1.0, 1.0, 3)
    first.add(steps.BENCHMARKS, Outcome("G: won", "passed", "", [Result("G", "won", timing, {"peer": timing})], 0.0))
    first.add("A", Outcome("wrong", "failed", "by far", None, 0.0))
    second = Folder(tmp_path, is_rehearsal=False, resumes=True)
    second.add("A", Outcome("wrong", "not run", "", None, 0.0))
    assert second.markdown() == first.markdown()
    assert (second.has_passed(steps.BENCHMARKS, "G: won"), second.has_passed("A", "wrong")) == (True, False)
    with pytest.raises(UsageError, match="only one of the two runs is a rehearsal"):
        Folder(tmp_path, is_rehearsal=True, resumes=True)
    (tmp_path / "checks.json").write_text("[]")
    with pytest.raises(UsageError, match="damaged"):
        Folder(tmp_path, is_rehearsal=False, resumes=True)


@pytest.mark.parametrize(
    ("subject", "prints", "status", "expected"),
    [
        ("rope", "every sample has run\n========= ERROR SUMMARY: 0 errors", 0, "passed"),
        ("rope", "every sample has run\n========= Invalid __global__ read of size 16 bytes", 86, "failed"),
        ("rope", "========= ERROR SUMMARY: 0 errors", 0, "failed"),
        ("rope", "========= Error: Device not supported", 255, "skipped"),
        (sanitizer.PLANTED, "========= Invalid __global__ write of size 8 bytes", 86, "passed"),
        (sanitizer.PLANTED, "every sample has run\n========= ERROR SUMMARY: 0 errors", 0, "failed"),
    ],
)
def test_the_sanitizers_verdict(subject, prints, status, expected, tmp_path, monkeypatch):
    (stand_in := tmp_path / "compute-sanitizer").write_text(
        f"#!/bin/sh\necho '========= COMPUTE-SANITIZER\n{prints}'\nexit {status}\n"
    )
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert sanitizer.watches("memcheck", subject, 60, GPU).status == expected


def test_a_program_that_hangs_is_stopped():
    assert programs.run(["sleep", "3600"], 0.2).status == "hung"


@pytest.mark.slow
@pytest.mark.parametrize("name", hidet_backend.MODELS)
def test_the_models_for_hidets_backend_pass_with_another(name):
    assert hidet_backend.compiles(name, "aot_eager", CPU).status == "passed"


@pytest.mark.parametrize("launch", [launches.plainly, launches.from_a_new_thread, launches.first_in_a_backward_pass])
def test_the_echo_comes_back(launch, emulated):
    assert launch(CPU) == Finding("passed", "with 163 KiB of dynamic shared memory")


def test_a_truncated_integer_is_noticed(emulated, monkeypatch):
    launch = plans.Plan.start
    monkeypatch.setattr(plans.Plan, "start", lambda plan, tensors, s: launch(plan, tensors, (s[0], s[1] % 2**32)))
    assert launches.plainly(CPU).status == "failed"


def run_probe(name):
    probe = instructions.PROBES[name]
    source = probe.source(Inputs("cpu"))
    return source, probe.run(probe.model(Target("cuda", "sm_90")), source)


@pytest.mark.parametrize("name", ["cvt to bf16", "cvt from fp16", "cvt from e4m3"])
def test_conversion_probes_agree_with_torch(name):
    source, result = run_probe(name)
    torch.testing.assert_close(result, source.to(result.dtype), rtol=0, atol=0, equal_nan=True)


def test_the_ldmatrix_probe_shows_the_layout():
    source, result = run_probe("ldmatrix.trans")
    matrices = source.view(32, 8)[torch.arange(32) * 5 % 32].view(4, 8, 8).mT
    assert torch.equal(result.view(32, 4, 2), matrices.reshape(4, 32, 2).transpose(0, 1))


def test_the_mma_probe_multiplies():
    source, result = run_probe("mma.sync bf16, whole numbers")
    words = source.float().view(8, 4, 6, 2)  # [g, t, word, half]
    a = words[:, :, :4].unflatten(2, (2, 2)).permute(3, 0, 2, 1, 4).reshape(16, 16)
    b = words[:, :, 4:].permute(2, 1, 3, 0).reshape(16, 8)
    assert torch.equal(result.view(8, 4, 2, 2).permute(2, 0, 1, 3).reshape(16, 8), 2 * a @ b)


def test_the_fp8_mma_probe_multiplies():
    source, result = run_probe("mma.sync e4m3 x e5m2, whole numbers")
    words = source.view(8, 4, 6, 4)  # [g, t, word, byte]
    a = words[:, :, :4].view(torch.float8_e4m3fn).float().unflatten(2, (2, 2)).permute(3, 0, 2, 1, 4).reshape(16, 32)
    b = words[:, :, 4:].view(torch.float8_e5m2).float().permute(2, 1, 3, 0).reshape(32, 8)
    assert torch.equal(result.view(8, 4, 2, 2).permute(2, 0, 1, 3).reshape(16, 8), 2 * a @ b)


@pytest.mark.parametrize(("arch", "status"), [("sm_80", "skipped"), ("sm_90", "passed")])
def test_an_fp8_probe_needs_the_instruction(arch, status):
    with plans.override(host=plans.emulator(arch)):
        assert instructions.compare("cvt to e4m3", CPU).status == status


def test_the_cp_async_probe_copies_and_fills_with_zeros():
    source, result = run_probe("cp.async")
    assert torch.equal(result[result != 0].sort().values, source)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_red_probe_adds_and_flushes_subnormals(arch):
    probe = instructions.PROBES["red.add"]
    source = probe.source(Inputs("cpu"))
    expected = source.view(-1, 2).sum(1)
    expected[:3] = torch.tensor([2e-38, 2e-38, -0.0])
    torch.testing.assert_close(probe.run(plans.emulator(arch), source), expected, rtol=0, atol=0, equal_nan=True)


def test_a_gpu_that_differs_from_the_emulator_fails_its_probe(emulated, monkeypatch):
    assert instructions.compare("cp.async", CPU).status == "passed"
    run, shifts = instructions.Probe.run, iter([1, 0])
    monkeypatch.setattr(instructions.Probe, "run", lambda *arguments: run(*arguments).roll(next(shifts)))
    finding = instructions.compare("cp.async", CPU)
    assert finding.status == "failed"
    assert finding.data["device"] != finding.data["emulator"]


@pytest.mark.parametrize("arch", ["sm_90", pytest.param("sm_80", marks=pytest.mark.slow)])
def test_every_probe_compiles_for_a_gpu(arch):
    target = Target("cuda", arch, 163 << 10)
    for probe in filter(lambda probe: probe.fits(target), instructions.PROBES.values()):
        build = events.Build(probe.kernel, probe.problem, probe.kernel.space(probe.problem, target)[0], target)
        assert compiler.compiled(build).binary.startswith(b"\x7fELF")


def test_a_schedule_is_forced_and_named(emulated):
    default, second = (ops.check_schedule("softmax", 3, rank, 2, CPU) for rank in (0, 1))
    assert (default.status, second.status) == ("passed", "passed")
    assert default.data > 1
    assert default.detail.partition(";")[2] != second.detail.partition(";")[2]


def test_gradients_are_checked_in_both_modes_and_repeated_in_the_deterministic_one(emulated):
    with recorded(events.Launched) as seen:
        assert ops.check_schedule("attention_training", 1, 0, 2, CPU).status == "passed"
    backward = [launch.build.problem for launch in seen if launch.build.kernel.name == "attention_backward"]
    assert [problem.deterministic for problem in backward] == [True, False, True, True]
    assert not torch.are_deterministic_algorithms_enabled()


def test_bits_that_change_between_runs_fail(monkeypatch):
    cases = ALL_CASES["softmax"]
    sample = cases.simplest

    def unsteady(x, flavor):
        return sample.function(x, flavor) + 1e-9 * torch.rand(x.shape)

    planted = dataclasses.replace(cases, samples=[dataclasses.replace(sample, function=unsteady)])
    monkeypatch.setitem(ALL_CASES, "softmax", planted)
    finding = ops.check_schedule("softmax", 0, 0, 3, CPU)
    assert (finding.status, finding.detail.partition(";")[0]) == (
        "failed",
        "2 of 3 runs gave other bits than the first",
    )


@pytest.mark.slow
def test_make_rehearses_in_the_emulator_and_installs_nothing(tmp_path):
    report, venv = tmp_path / "report", tmp_path / "venv"
    command = ["make", "gpu-report", f"REPORT_PYTHON={sys.executable}", f"REPORT_DIR={report}", f"VENV={venv}"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert not venv.exists()
    assert {file.name for file in report.iterdir()} == {
        "report.md",
        "checks.json",
        "probes.json",
        "bench.json",
        "log.txt",
    }
    assert (report / "report.md").read_text() in result.stdout
    assert "Nothing ran on a GPU" in result.stdout
    assert "no time here is a measurement" in json.loads((report / "bench.json").read_text())["method"]
    checks = recorded_checks(report)
    assert checks["on a side stream"]["status"] == "skipped"
    assert all(checks[name]["status"] == "passed" for name in [*instructions.PROBES, *ALL_CASES, *FAMILIES, "host"])


@pytest.mark.parametrize("name", ["host", pytest.param("rms_norm", marks=pytest.mark.slow)])
def test_a_benchmark_is_compiled_ahead_and_then_timed(name):
    assert timings.compile_ahead(name, 1, CPU) == Finding("passed")
    (result,) = timings.time_case(name, 1, CPU).data
    assert (result.label, result.left_out) == (timings.benchmarks(name, CPU)[1].sample.label, {})
    assert result.ratio is not None


@pytest.mark.parametrize("replays", [True, False])
def test_the_graph_checks_notice_an_empty_graph(replays, emulated, monkeypatch):
    captured, launch = [], plans.Plan.start

    def replay():
        for arguments in captured if replays else ():
            launch(*arguments)

    def capture(graph, capture_error_mode="global"):
        return mock.patch.object(plans.Plan, "start", lambda *arguments: captured.append(arguments))

    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: mock.Mock(replay=replay))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    with outputs_start_as_nan():
        findings = launches.first_loaded_in_a_capture("global", CPU), ops.replays_in_a_graph("rope", CPU)
    assert {finding.status for finding in findings} == {"passed" if replays else "failed"}


@pytest.mark.parametrize("reseeded", [[], ["attention"], ["attention", "attention_backward"]], ids=len)
def test_the_dropout_check_notices_a_stale_seed_and_one_that_changes_for_backward(reseeded, emulated, monkeypatch):
    captured, launch = [], plans.Plan.start

    def replay():
        for plan, tensors, scalars in captured:
            if plan.build.kernel.name in reseeded:
                tensors[6].add_(1)
            launch(plan, tensors, scalars)

    capture = mock.patch.object(plans.Plan, "start", lambda *arguments: captured.append(arguments))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: mock.Mock(replay=replay))
    monkeypatch.setattr(torch.cuda, "graph", lambda graph: capture)
    assert ops.dropout_replays_in_a_graph(CPU).status == ("passed" if reseeded == ["attention"] else "failed")
