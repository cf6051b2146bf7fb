"""Recording calls, making them again, and tuning them in a child process."""

import copy
import random
import re
import threading

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import recorded
from hpex_hidet import functional, hpu, tuning
from hpex_hidet._bench.report import time_text
from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._cases.case import Inputs, differentiable_part
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops._core import capture
from hpex_hidet._ops._core.geometry import Geometry, Noise
from hpex_hidet._ops._core.trial import Trial
from hpex_hidet._runtime import events, plans, results
from hpex_hidet.optimizers import FusedAdamW, FusedLamb
from hpex_hidet.tuning import _recordings, _search, _store, _tuner
from tuning_helpers import Actor, jobs_of, own_results, store  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_results")
CPU = torch.device("cpu")


def norm(x):
    return functional.rms_norm(x, (64,))


def run(*jobs, budget=None, search=_search.search, **options):
    _tuner.run(jobs, report := tuning.Report(), budget, "new", search, **options)
    return report


def test_calls_are_counted_by_bucket_even_if_they_had_shortcuts():
    def program():
        for rows in (40, 40, 50, 100):
            norm(torch.ones(rows, 64))
        y = norm(torch.ones(40, 64, requires_grad=True))
        (thread := threading.Thread(target=y.sum().backward)).start()
        thread.join()

    program()
    counts = [(job.key.kernel, job.key.bucket, job.calls) for job in jobs_of(program)]
    assert counts == [("rms_norm", (64,), 4), ("rms_norm", (128,), 1), ("rms_norm_backward", (64,), 1)]
    program()
    assert plans.shortcuts


def test_a_pass_that_an_optimizer_rehearses_counts_once():
    (weight := torch.ones(5, requires_grad=True)).grad = torch.ones(5)
    assert {job.calls for job in jobs_of(FusedLamb([weight]).step) if "lamb" in job.label} == {1}


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 9)), max_size=3), st.integers(0, 3), st.booleans())
def test_a_scratch_tensor_is_laid_out_like_the_original(axes, offset, is_mask):
    shape, strides = [size for size, _ in axes], [stride for _, stride in axes]
    memory = torch.arange(200) % 3 == 0 if is_mask else torch.full((200,), 7.0)
    tensor = memory.as_strided(shape, strides, offset)
    scratch = Geometry.of(tensor, keeps_values=is_mask).tensor(CPU, Noise(CPU))
    assert (scratch.shape, scratch.stride(), scratch.dtype) == (tensor.shape, tensor.stride(), tensor.dtype)
    assert scratch.data_ptr() % 16 == tensor.data_ptr() % 16
    assert torch.equal(scratch, tensor) if is_mask else not (scratch == 7).any()


def jobs_of_sample(sample, make):
    def both_passes(*arguments):
        leaves = [v.detach().requires_grad_() if i in sample.gradients else v for i, v in enumerate(arguments)]
        outputs = sample.function(*leaves)
        if sample.gradients:
            output = differentiable_part(outputs)
            output.backward(torch.ones_like(output))

    return [job for job in jobs_of(both_passes, *sample.arguments(make)) if len(job.space) > 1]


def assert_replays(sample, make, tmp_path):
    """The recording survives a file, and made again it launches the same program, which passes the check."""
    _recordings.save(tmp_path / "calls.json", jobs := jobs_of_sample(sample, make))
    loaded = {job.key: job for job in _recordings.load(tmp_path / "calls.json", make.device, "all")}
    for job in jobs:
        workbench = loaded[job.key].subject.workbench()
        assert workbench.check(0) is None, f"{sample.label}: {job.key.kernel} {job.label}"
        assert workbench.calls(0)
    return jobs


@pytest.mark.parametrize("op", ["rope", "softmax"])
def test_a_first_sample_replays(op, make, tmp_path):
    assert len(assert_replays(ALL_CASES[op].simplest, make, tmp_path)) == 2


@pytest.mark.slow
@pytest.mark.parametrize("op", ALL_CASES)
def test_the_samples_replay(op, backend, make, tmp_path):
    if (op, backend) == ("delayed_scaling", "cpu"):
        pytest.skip("its CPU kernels have one schedule, so nothing is tuned")
    assert all([assert_replays(sample, make, tmp_path) for sample in ALL_CASES[op].samples[::4]])  # noqa: C419


def test_the_report_has_torchs_time_for_the_op():
    report = run(*jobs_of(norm, torch.ones(40, 64)), search=lambda track, hints: _search.Verdict(0, 1.0, 1.0))
    [case] = report.cases
    assert case.torch_seconds > 0 and time_text(case.torch_seconds) in str(report)


@pytest.mark.slow
def test_a_large_call_is_checked_on_a_small_part(monkeypatch):
    make = Inputs(CPU)
    q, k, mask = make.normal(2, 4, 3000, 64).requires_grad_(), make.normal(2, 2, 3000, 64), make.booleans(2, 1, 1, 3000)
    attend, complaint, sizes = functional.scaled_dot_product_attention, Trial.complaint, []
    monkeypatch.setattr(
        Trial, "complaint", lambda trial, found: sizes.append(found[0].numel()) or complaint(trial, found)
    )
    for job in jobs_of(lambda: attend(q, k, k, mask, dropout_p=0.1, enable_gqa=True).sum().backward()):
        assert job.subject.workbench().check(1) is None
    assert sizes and max(sizes) < q.numel() / 4


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda y: y[0].mul_(1.001), "error"),
        (None, "error inf"),
        (lambda y: y[9000:].zero_(), "differs from the default schedule's at full size"),
    ],
    ids=["slightly off", "writes nothing", "wrong only when large"],
)
def test_the_check_finds_a_faulty_schedule(fault, complaint, monkeypatch):
    [job] = jobs_of(norm, torch.ones(10_000, 64))
    workbench, load = job.subject.workbench(), plans.load
    assert workbench.check(1) is None

    def faulty(build, device):
        def launch(tensors, scalars):
            if fault:
                load(build, device)(tensors, scalars)
                fault(tensors[2])

        return launch if build == job.subject.build(1) else load(build, device)

    monkeypatch.setattr(plans, "load", faulty)
    assert complaint in workbench.check(1)


def test_bad_candidates_are_reported_and_the_run_goes_on():
    report = run(Actor([8, "does not compile", "crashes", 1, "is wrong", 16]).job())
    [case] = report.cases
    assert [c.status for c in case.candidates] == ["timed", "failed", "crashed", "timed", "wrong", "timed"]
    assert (case.status, case.schedule) == ("tuned", {"part": 1})
    assert [result.schedule for result in _store.everything()] == [{"part": 1}]
    assert report.step.is_faster and "6 of 6" in str(report)
    assert all(words in str(report) for words in ("no such type", "crashed: Killed", "wrong: off by one", "1 tuned"))


@pytest.mark.slow
def test_a_hang_a_late_crash_and_a_wrong_default_cost_no_other_result():
    first, second = Actor(["is wrong", 1], "first"), Actor([8, "hangs", "crashes later", 1], "second")
    failed, tuned = run(second.job(), first.job(calls=50)).cases
    assert (failed.status, failed.note) == ("failed", "the default schedule is wrong: off by one")
    assert [candidate.status for candidate in tuned.candidates] == ["timed", "hung", "crashed", "timed"]
    assert [result.label for result in _store.everything()] == ["second"]


def test_ctrl_c_keeps_what_is_finished_and_the_costliest_goes_first():
    def search_once(track, hints):
        if _store.everything():
            raise KeyboardInterrupt
        return _search.Verdict(0, 1.0, 1.0)

    jobs, report = [Actor([1, 1], "large", work=5).job(), Actor([1, 1], "frequent").job(calls=9)], tuning.Report()
    with pytest.raises(KeyboardInterrupt):
        _tuner.run(jobs, report, None, "new", search_once)
    assert [(case.label, case.status) for case in report.cases] == [("frequent", "default"), ("large", "unfinished")]
    assert [result.label for result in _store.everything()] == ["frequent"]


def test_the_budget_ends_a_run_in_mid_task():
    report = run(Actor(["hangs", 1]).job(), budget=0.3)
    assert report.cases[0].status == "unfinished" and "Run it again" in str(report)
    assert _store.everything() == []


def random_states():
    return (
        torch.get_rng_state().tolist(),
        random.getstate(),
        [numpy.asarray(v).tolist() for v in numpy.random.get_state()],
    )


def test_autotune_leaves_the_callers_state_alone_and_its_result_is_used():
    (weight := torch.ones(1000, requires_grad=True)).grad = torch.ones(1000)
    (twin := torch.ones(1000, requires_grad=True)).grad = torch.ones(1000)
    optimizer, untuned, states = FusedAdamW([weight]), FusedAdamW([twin]), random_states()
    untuned.step()
    with tuning.autotune() as report:
        optimizer.step()
    assert random_states() == states
    assert torch.equal(weight, twin) and torch.equal(weight.grad, twin.grad)
    torch.testing.assert_close(optimizer.state_dict()["state"], untuned.state_dict()["state"], rtol=0, atol=0)

    [case] = report.cases
    assert case.torch_seconds and case.share == 1
    assert case.status in ("tuned", "default", "dropped") and {candidate.status for candidate in case.candidates} == {
        "timed"
    }
    with recorded(events.Launched) as launches, tuning.autotune() as again:
        optimizer.step()
    assert results.fields_of(launches[0].build.schedule) == case.schedule
    assert (again.cases[0].status, again.cases[0].speedup, again.seconds) == ("stored", case.speedup, 0)


@pytest.mark.slow
def test_a_function_is_called_again_only_if_it_is_repeatable():
    calls, states = [], random_states()

    def step():
        calls[-1] += 1
        norm(torch.randn(4, 64))

    for repeatable in (False, True):
        calls.append(0)
        tuning.tune(step, budget=None if repeatable else 1e-9, repeatable=repeatable)
    assert calls[0] == 1 < calls[1] and random_states() == states


def test_tune_calls_its_function_on_copies_and_puts_the_random_state_back():
    def function(x, *, same):
        assert x is same and x.stride() == (128, 1)
        norm(x).sum().backward()
        x.detach().normal_().add_(random.random() + numpy.random.rand())

    x, states = torch.ones(4, 128)[:, :64].requires_grad_(), random_states()
    with deterministic_mode(True):
        report = tuning.tune(function, x, same=x)
    assert (x == 1).all() and x.grad is None and random_states() == states
    assert [case.note for case in report.cases] == ["deterministic mode always takes the default"] * 2


def test_retune_ignores_a_stored_result():
    [job] = jobs_of(norm, x := torch.ones(40, 64))
    store(job, job.space[1])
    assert tuning.tune(norm, x).cases[0].status == "stored"
    assert tuning.tune(norm, x, retune=True, budget=1e-9).cases[0].status == "unfinished"
    assert [result.schedule for result in _store.everything()] == [job.space[1]]


def test_nothing_is_timed_in_the_emulator():
    with plans.override(host=plans.emulator("sm_90")):
        [case] = tuning.tune(norm, torch.ones(4, 64)).cases
    assert (case.status, case.seconds) == ("skipped", None) and "emulator" in case.note


def test_a_block_that_raises_tunes_nothing():
    with pytest.raises(ZeroDivisionError), tuning.autotune() as report:
        norm(torch.ones(4, 64)), 1 / 0
    assert report.cases == [] and _store.everything() == []


def test_tuning_is_refused_during_a_capture(monkeypatch):
    monkeypatch.setattr(capture, "is_under_way", lambda: True)
    with pytest.raises(RuntimeError, match="during a graph capture"):
        tuning.tune(norm, torch.ones(4, 64))


def test_a_graph_that_is_captured_inside_the_block_replays_rightly():
    x, graph = torch.ones(4, 64), hpu.HPUGraph()
    with deterministic_mode(True), tuning.autotune():
        with hpu.graph(graph):
            y = norm(x)
        x.copy_(torch.arange(64.0))
        graph.replay()
    assert torch.equal(y, norm(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": 0}, ValueError, "budget must be more than 0 seconds, got 0"),
        ({"budget": float("nan")}, ValueError, "got nan"),
        ({"budget": "60"}, TypeError, "budget must be a number of seconds or None, got str"),
        ({"retune": "no"}, TypeError, "retune must be True or False, got 'no'"),
        ({"repeatable": 3}, TypeError, "repeatable must be True or False, got 3"),
    ],
)
def test_bad_options_are_refused_before_the_call(options, error, message):
    with pytest.raises(error, match=message):
        tuning.tune(pytest.fail, **options)


def test_a_report_shows_a_users_text_as_text():
    job = Actor([1, 2], "<b>$x$</b>").job()
    store(job, job.space[1])
    job.stored, skipped = _store.everything()[0], copy.copy(job)
    skipped.obstacle = "<i>"
    report = run(job, skipped)
    assert re.search(r"<b>\$x\$</b> +1 +[\d.]+% +- +- +2.00 s +1.00 s +2.00x +part=2 \(stored\)", str(report))
    assert "<b>" not in report._repr_html_() and "<i>" not in report._repr_html_()
    assert [bar.get_width() for bar in report.plot().patches] == [1, 0.5]
