"""How a run shares out its budget, and how it judges the whole step."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from helpers import recorded
from hpex_hidet import functional, tuning
from hpex_hidet._bench import clocks
from hpex_hidet._runtime import events, results
from hpex_hidet.tuning import _entries, _search, _store, _tuner
from hpex_hidet.tuning._budget import OutOfTime
from hpex_hidet.tuning._whole_step import RealStep, StepGain
from tuning_helpers import Actor, jobs_of, own_results, store  # noqa: F401

pytestmark = pytest.mark.usefixtures("own_results")


def pick_the_second(track, hints):
    return _search.Verdict(1, 1e-3, 2e-3)


def run(*jobs, budget=None, wanted="new", search=pick_the_second, **options):
    _tuner.run(jobs, report := tuning.Report(), budget, wanted, search, **options)
    return report


def test_the_budget_goes_by_share_and_the_smallest_are_skipped():
    allowed = {}

    def search(track, hints):
        allowed[len(track.space)] = track.seconds_left()
        return _search.Verdict(0, 1e-3, 1e-3)

    # Their guesses of their own work are in the wrong order.
    jobs = Actor([1] * 2, "a", 1).job(9000), Actor([1] * 3, "b", 99, 7).job(1000), Actor([1] * 4, "c", 1e9).job(1)
    report = run(*jobs, budget=1000, search=search)
    a, b, c = report.cases
    assert [case.label + " " + case.status for case in report.cases] == ["a default", "b default", "c skipped"]
    assert a.share + b.share + c.share == pytest.approx(1) and c.share < 0.01
    assert allowed[2] == pytest.approx(a.share * allowed[3], rel=0.05)  # the last gets all that is left
    assert a.torch_seconds is None and b.torch_seconds
    assert {result.label for result in _store.everything()} == {"a", "b"}
    assert "under 1% of the time: 1," in str(report) and "Nothing changed" in str(report) and report.step is None

    for job, result in zip(jobs, _store.everything(), strict=False):
        job.stored = result
    again = run(*jobs, search=pytest.fail)
    assert sorted(case.status for case in again.cases) == ["skipped", "stored", "stored"] and again.seconds == 0
    assert run(jobs[2], budget=1e-9).cases[0].status == "unfinished"  # alone, it is worth tuning


@pytest.mark.slow
def test_a_call_that_is_too_long_for_the_budget_says_so():
    report = run(Actor([2000, 1], "long").job(), Actor([1, 1], "short").job(500), budget=40, search=_search.search)
    assert [case.status for case in report.cases] == ["unfinished", "default"]
    assert "trying one schedule takes" in str(report) and "larger budget" in str(report)


@pytest.mark.slow
def test_calls_that_are_no_program_have_no_shares():
    report = run(Actor([1, 1], "a").job(9000), Actor([1, 1], "b").job(), is_program=False)
    assert [(case.status, case.share) for case in report.cases] == [("tuned", None)] * 2 and report.step is None


@pytest.mark.slow
def test_a_pick_that_does_not_speed_up_the_replayed_step_is_dropped():
    report = run(Actor([8, 1], roles_on_replay=[1, 8]).job(), search=_search.search)
    assert (report.cases[0].status, report.cases[0].tried, report.speedup) == ("dropped", 2, 1)
    assert report.step.is_replay and report.step.speedup < 1 and "the picks are not kept" in str(report)
    assert [result.schedule for result in _store.everything()] == [{"part": 8}]


def step():
    functional.rms_norm(torch.ones(40, 64), (64,))


def schedule_in_use():
    with recorded(events.Launched) as launches:
        step()
    return results.fields_of(launches[0].build.schedule)


@pytest.fixture
def job_whose_picks_take(monkeypatch):
    """By a made-up clock, on which the step takes 0.3 s with the default."""

    def job_for(seconds):
        def clock(calls):
            return len(calls) * (0.3 if schedule_in_use() == job.space[0] else seconds)

        [job] = jobs_of(step)
        monkeypatch.setattr(clocks, "wall_time", clock)
        for module in (_tuner, _entries):
            monkeypatch.setattr(module, "LEAST_SHARE", 0)
        return job

    return job_for


def test_picks_that_slow_the_real_step_are_dropped(job_whose_picks_take):
    report = run(job := job_whose_picks_take(0.5), step=step)
    assert report.cases[0].status == "dropped" and report.cases[0].share < 0.5
    assert report.step.speedup == pytest.approx(0.6) and not report.step.is_replay
    assert schedule_in_use() == job.space[0]


_IN_A_FRESH_PROCESS = """
import torch
from hpex_hidet import functional, tuning
torch.set_num_threads({})
[case] = tuning.tune(functional.rms_norm, torch.ones(40, 64), (64,)).cases
print(case.status, case.schedule)
"""


@pytest.mark.slow
def test_picks_that_speed_up_the_real_step_are_reported_and_reach_a_fresh_process(job_whose_picks_take):
    report = run(job := job_whose_picks_take(0.1), step=step)
    assert report.cases[0].status == "tuned" and "the speedup is 3.000x" in str(report) and report.step.is_faster
    assert schedule_in_use() == job.space[1]
    program = _IN_A_FRESH_PROCESS.format(torch.get_num_threads())
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"stored {job.space[1]}\n"


@pytest.mark.slow
@pytest.mark.parametrize(("earlier", "seconds", "left"), [(2, 0.5, 2), (1, 0.3, 1), (1, 0.5, 0)])
def test_a_dropped_pick_gives_way_to_the_earlier_one_unless_that_was_slower(
    earlier, seconds, left, job_whose_picks_take
):
    store(job := job_whose_picks_take(seconds), job.space[earlier])
    assert run(*jobs_of(step), wanted="all", step=step).cases[0].status == "dropped"
    assert schedule_in_use() == job.space[left] and len(_store.everything()) == 1


@pytest.mark.slow
def test_a_dropped_pick_leaves_what_another_process_has_stored_since(job_whose_picks_take):
    def step_beside_another_run():
        for result in _store.everything():
            if result.schedule == job.space[1]:
                _store.save(replace(result, schedule=job.space[2], measured_at=_store.stamp_for(job.key)))

    job = job_whose_picks_take(0.5)
    assert run(job, step=step_beside_another_run).cases[0].status == "dropped"
    assert schedule_in_use() == job.space[2]


@pytest.mark.slow
def test_the_real_step_is_timed_even_if_the_budget_has_run_out(job_whose_picks_take):
    def search_once(track, hints):
        if _store.everything():
            raise OutOfTime
        return pick_the_second(track, hints)

    job, other = job_whose_picks_take(0.5), Actor([1, 1]).job()
    job.calls = 10**6
    report = run(job, other, budget=1000, search=search_once, step=step)
    assert [case.status for case in report.cases] == ["dropped", "unfinished"]


@pytest.mark.slow
def test_picks_that_promise_too_little_leave_the_steps_time_to_long_calls(monkeypatch):
    def search(track, hints):
        return _search.Verdict(int(len(track.space) == 2), 0.999, 1.0)

    monkeypatch.setattr(_tuner, "USUAL_SECONDS", 10_000)
    monkeypatch.setattr(_tuner, "_STEP_SECONDS", 10_000)
    monkeypatch.setattr(_search, "LEAST_TURNS", 10_000)  # the long call needs over half of the time
    report = run(Actor([1, 1], "short").job(900), Actor([550] * 3, "long").job(), search=search, step=step)
    assert [case.status for case in report.cases] == ["dropped", "default"] and report.step is None
    assert "not kept, as they would save 0.1% of the step" in str(report)


def test_only_a_large_call_tries_to_store_its_output_past_the_cache():
    small, large = (jobs_of(functional.rms_norm, torch.ones(rows, 64), (64,))[0] for rows in (40, 1 << 16))
    assert [small.space[number]["streams_from"] for number in small.subject.unfair] == [0, 0]
    assert not large.subject.unfair


def test_a_steps_slow_first_calls_do_not_shrink_its_kernels_shares(monkeypatch):
    times = iter([0.9, 0.06, 0.05])
    monkeypatch.setattr(clocks, "wall_time", lambda calls: len(calls) * next(times, 0.01))
    (real := RealStep(step)).time_again()
    assert real.seconds == pytest.approx(0.01)


def test_a_steps_gain_comes_with_its_uncertainty():
    few = StepGain.of([(ratio, 1.0) for ratio in (0.98, 1.02, 1.04, 1.5)], is_replay=False)
    assert (few.speedup, few.least, few.most, few.confidence) == pytest.approx((1.03, 0.98, 1.5, 0.875))
    assert "within this machine's noise" in str(few) and not few.is_faster
    many = StepGain.of([(1 + number / 100, 1.0) for number in range(1, 21)], is_replay=False)
    assert (many.least, many.most, many.confidence) == pytest.approx((1.06, 1.15, 0.9586), abs=1e-4)  # as in the tables
    assert "noise" not in str(many) and many.is_faster


def test_a_decoding_product_is_timed_on_weights_that_have_left_the_cache():
    weight = torch.ones(2048, 2048)
    jobs = [jobs_of(functional.linear, torch.ones(rows, 2048), weight)[0] for rows in (1, 17)]
    assert [len(job.subject.workbench().calls(0)) for job in jobs] == [6, 1]
    assert all(len(job.space) > 20 for job in jobs)
