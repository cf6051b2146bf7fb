"""Works through the jobs, costliest first, and stores each result as soon as it is known."""

import math
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from subprocess import DEVNULL

from tqdm import tqdm

from hpex_hidet._runtime import plans
from hpex_hidet._runtime.isolation import Worker
from hpex_hidet._runtime.recording import SPOOL_VARIABLE
from hpex_hidet._runtime.results import Result
from hpex_hidet.tuning import _search, _store
from hpex_hidet.tuning._contest import Abandoned, Contest, OutOfTime
from hpex_hidet.tuning._recorder import Job, Wanted, costliest_first
from hpex_hidet.tuning._report import Case, Report

_CHILD_VARIABLES = {"PT_HPU_AUTOLOAD": "0", SPOOL_VARIABLE: "", "HPEX_HIDET_BACKEND": "auto"}
_BAR = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"
_TIMING_STEPS = 4  # about as many heats and looks as a job has


def _with_result(case: Case, result: Result) -> Case:
    return replace(case, schedule=dict(result.schedule), seconds=result.seconds, default_seconds=result.default_seconds)


def _untried(job: Job, wanted: Wanted) -> Case:
    default = dict(job.space[0])
    case = Case(job.key.kernel, job.label, job.key.device, job.calls, "unfinished", default, default)
    if job.obstacle:
        return replace(case, status="skipped", note=job.obstacle)
    return case if job.is_wanted(wanted) or not job.stored else replace(_with_result(case, job.stored), status="stored")


def _tune(job: Job, case: Case, contest: Contest, search: _search.Search) -> Case:
    try:
        number, seconds, default_seconds = contest.run(search)
    except Abandoned as reason:
        return replace(case, status="failed", note=str(reason), candidates=contest.candidates())
    result = Result(job.key, job.space[number], job.label, seconds, default_seconds, _store.stamp_for(job.key))
    case = replace(case, candidates=contest.candidates(), torch_seconds=contest.torch_seconds())
    _store.save(result)  # last, so that an interrupted run reports what it has stored
    return replace(_with_result(case, result), status="tuned" if number else "default")


class _Progress:
    """One bar for the whole run, since notebooks cannot nest them."""

    def __init__(self, jobs: list[Job]) -> None:
        self._bar = tqdm(total=sum(map(self._steps, jobs)), leave=False, bar_format=_BAR, miniters=0, mininterval=0.5)
        self._jobs, self._started, self._limit, self._title = len(jobs), 0, 0, ""

    @staticmethod
    def _steps(job: Job) -> int:
        return 1 + 2 * len(job.space) + _TIMING_STEPS

    def start(self, job: Job) -> None:
        self._bar.update(self._limit - self._bar.n)
        self._started, self._limit = self._started + 1, self._limit + self._steps(job)
        self._title = f"{self._started}/{self._jobs} {job.key.kernel}"
        self._bar.set_description_str(self._title)

    def step(self, activity: str) -> None:
        self._bar.set_description_str(f"{self._title}: {activity}", refresh=False)
        self._bar.update(int(self._bar.n < self._limit))

    def close(self) -> None:
        self._bar.close()


@contextmanager
def _worker_for(budget: float) -> Iterator[Worker]:
    """It starts at once, to import torch while the first job compiles, and is stopped in mid-task at the deadline."""
    stop = threading.Event()
    alarm = threading.Timer(min(budget, threading.TIMEOUT_MAX), stop.set)
    alarm.daemon = True
    try:
        with closing(Worker(DEVNULL, stop, _CHILD_VARIABLES)) as worker:
            alarm.start()
            worker.start()
            yield worker
    finally:
        alarm.cancel()


def run(
    jobs: Iterable[Job], report: Report, budget: float | None, wanted: Wanted, search: _search.Search = _search.search
) -> None:
    """Fills in the report as it goes, so after Ctrl-C that still says what is finished."""
    jobs, started, budget = costliest_first(jobs), time.monotonic(), math.inf if budget is None else budget
    report.cases[:] = [_untried(job, wanted) for job in jobs]
    if not (pending := {position: job for position, job in enumerate(jobs) if job.is_wanted(wanted)}):
        return
    _store.check_writable()
    try:
        with (
            tempfile.TemporaryDirectory(prefix="hpex_hidet-") as folder,
            _worker_for(budget) as worker,
            closing(_Progress(list(pending.values()))) as progress,
        ):
            new_contest = partial(Contest, worker=worker, file=Path(folder, "subject"), deadline=started + budget)
            for position, job in pending.items():
                progress.start(job)
                contest = new_contest(job, tell=progress.step)
                report.cases[position] = _tune(job, report.cases[position], contest, search)
    except OutOfTime:
        pass
    finally:
        report.seconds = time.monotonic() - started
        plans.forget()
