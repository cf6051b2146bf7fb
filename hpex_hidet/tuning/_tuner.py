"""A run finds each job's share of the time, searches it for that share of the budget, and times the whole step."""

import math
import statistics
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

from tqdm import tqdm

from hpex_hidet._bench.report import time_text
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.isolation import Worker
from hpex_hidet._runtime.recording import SPOOL_VARIABLE
from hpex_hidet._runtime.results import Result
from hpex_hidet.tuning import _search, _store
from hpex_hidet.tuning._budget import Budget, OutOfTime
from hpex_hidet.tuning._contest import Abandoned, Contest
from hpex_hidet.tuning._entries import Entry, as_noted, drop, note_the_skipped, share_out, skip_the_small, untried
from hpex_hidet.tuning._recorder import Job, Wanted, costliest_first
from hpex_hidet.tuning._report import LEAST_SHARE, Report
from hpex_hidet.tuning._whole_step import LEAST_PAIRS, RealStep, StepGain

USUAL_SECONDS = 40.0
"""What a run on a program aims at if it is given no budget."""
_CHILD_VARIABLES = {"PT_HPU_AUTOLOAD": "0", SPOOL_VARIABLE: "", "HPEX_HIDET_BACKEND": "auto"}
_BAR = "{percentage:3.0f}%|{bar:20}| {elapsed} {desc}"
_REPLAY_SHARE = 0.15  # of the time that is left after the survey
_REPLAY_PAIRS, _REPLAY_SECONDS = 9, 0.5
_MOST_REPLAY_SECONDS, _STEP_SECONDS = 5.0, 15.0  # a real step gets more if its least pairs take longer


def _medians_of_runs(values: Sequence[float], runs: int) -> list[float]:
    return [statistics.median(values[len(values) * i // runs : len(values) * (i + 1) // runs]) for i in range(runs)]


class _Run:
    def __init__(
        self,
        entries: list[Entry],
        budget: Budget,
        worker: Worker,
        folder: Path,
        bar: "tqdm[Any]",
        search: _search.Search,
    ) -> None:
        self._entries, self._budget, self._worker, self._folder = entries, budget, worker, folder
        self._bar, self._search = bar, search

    def _teller(self, title: str) -> Callable[[str], None]:
        def tell(activity: str) -> None:
            self._bar.set_description_str(f"{title}: {activity}", refresh=False)
            self._bar.update(sum(not entry.is_pending for entry in self._entries) - self._bar.n)

        return tell

    def _contest(self, entry: Entry, title: str, seconds: float = math.inf) -> Contest:
        tell = self._teller(f"{title} {entry.job.key.kernel}")
        return Contest(entry.job, self._worker, self._folder / "subject", self._budget, tell, seconds)

    def _pending(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.is_pending]

    def _picks(self) -> list[Entry]:
        return [entry for entry in self._entries if entry.case.status == "tuned"]

    def _tune(self, entry: Entry, seconds: float) -> None:
        job, contest = entry.job, self._contest(entry, "tuning", seconds)
        hints = [other.case.schedule for other in self._entries if other.case.kernel == entry.case.kernel]
        try:
            contest.begin()
            number, best, default = self._search(contest, [job.stored.schedule] if job.stored else hints)
        except Abandoned as reason:
            entry.case = replace(entry.case, status="failed", note=str(reason), candidates=contest.candidates())
            return
        entry.case = replace(
            entry.case, note="", candidates=contest.candidates(), torch_seconds=contest.torch_seconds()
        )
        result = Result(job.key, job.space[number], job.label, best, default, _store.stamp_for(job.key))
        entry.store(result, "tuned" if number else "default")  # last, so that an interrupted run reports what it stored

    def tune_each(self) -> None:
        """For calls that make up no program, so that none has a share."""
        for entry in self._pending():
            self._tune(entry, math.inf)

    def _survey(self, entry: Entry) -> None:
        contest = self._contest(entry, "surveying")
        try:
            seconds = contest.time_default()
        except Abandoned as reason:
            if entry.is_pending:
                entry.case = replace(entry.case, status="failed", note=str(reason), candidates=contest.candidates())
            return
        entry.turn_seconds, entry.case = contest.turn_seconds, replace(entry.case, default_seconds=seconds)

    def _tune_by_share(self, end: float) -> None:
        """What one case leaves goes to the rest. Calls that are too long for their share pool theirs, and go last."""
        queue = self._pending()

        def fair_seconds(entry: Entry) -> float:
            return (end - self._budget.spent()) * entry.seconds() / sum(other.seconds() for other in queue)

        queue = sorted(queue, key=lambda entry: _search.LEAST_TURNS * entry.turn_seconds > fair_seconds(entry))
        first = queue[0] if queue else None
        while queue:
            entry, left = queue[0], end - self._budget.spent()
            if entry is first or entry.least_seconds <= left:
                self._tune(entry, max(fair_seconds(entry), entry.least_seconds))
            else:
                note = f"trying one schedule takes {time_text(entry.least_seconds)}, and the budget had less left"
                entry.case = replace(entry.case, note=note)
            del queue[0]

    def _replayed_gain(self, picks: Sequence[Entry], seconds: float) -> StepGain:
        """Each pick races the default once more, on new tensors. The other cases count the same on both sides."""
        rest = sum(entry.seconds() for entry in self._entries if entry.case.status != "tuned")
        befores, afters = [rest] * _REPLAY_PAIRS, [rest] * _REPLAY_PAIRS
        for entry in picks:
            contest, number = self._contest(entry, "replaying"), entry.job.space.index(entry.case.schedule)
            contest.time_default()
            samples = contest.measure([0, number], _REPLAY_PAIRS, min(seconds / 2 / len(picks), _REPLAY_SECONDS))
            if number not in samples:
                raise Abandoned(f"the pick for {entry.case.kernel} {entry.case.label} broke")
            for totals, times in ((befores, samples[0]), (afters, samples[number])):
                for pair, each in enumerate(_medians_of_runs(times, _REPLAY_PAIRS)):
                    totals[pair] += entry.seconds(each)
        return StepGain.of([*zip(befores, afters, strict=True)], is_replay=True)

    def _promise(self) -> float:
        """The share of the time that the picks should save, by their own races."""
        return sum((entry.case.share or 0) * (1 - 1 / (entry.case.speedup or 1)) for entry in self._picks())

    def _drop_picks(self, note: str, is_slower: bool = False) -> None:
        for entry in self._picks():
            drop(entry, note, is_slower)

    def _judge_picks(self, report: Report, step: RealStep | None, seconds: float) -> None:
        if not (picks := self._picks()):
            return
        if step:
            self._worker.close()  # its memory is the step's again
            report.step = step.gain([entry.job.key for entry in picks], seconds, self._teller("timing the step"))
        else:
            try:
                report.step = self._replayed_gain(picks, seconds)
            except Abandoned as reason:
                self._drop_picks(f"the step could not be replayed: {reason}")
        if report.step and not report.step.is_faster:
            self._drop_picks("", is_slower=report.step.most < 1)

    def tune_program(self, report: Report, function: Callable[[], object] | None) -> None:
        step = RealStep(function) if function else None  # while the child starts
        for entry in self._entries:
            if entry.needs_timing:
                self._survey(entry)
        if step:
            step.time_again()
        share_out(self._entries, step.seconds if step else 0.0)
        self._entries.sort(key=lambda entry: -entry.seconds())
        skip_the_small(self._entries)
        note_the_skipped(self._entries)

        spent = self._budget.spent()
        if self._budget.limit is not None:
            left = 0.95 * self._budget.limit - spent  # the last case may overrun its share a little
        else:  # a lone case takes as long as it needs
            left = max(USUAL_SECONDS - spent, USUAL_SECONDS / 2) if len(self._pending()) > 1 else math.inf
        for_the_step = min(_REPLAY_SHARE * left, _MOST_REPLAY_SECONDS)
        if step:
            for_the_step = min(max(LEAST_PAIRS * step.pair_seconds, _STEP_SECONDS), left / 2)
        with suppress(OutOfTime):  # a real step is timed even then
            self._tune_by_share(spent + left - for_the_step)
        if self._budget.limit is None and self._pending() and self._promise() < LEAST_SHARE:
            self._tune_by_share(spent + left)  # the step's time is better spent on them
            if step and self._promise() < LEAST_SHARE:
                self._drop_picks(f"they would save {self._promise():.1%} of the step, too little to measure")
        self._judge_picks(report, step, for_the_step)


@contextmanager
def _worker_for(limit: float | None) -> Iterator[Worker]:
    """It starts at once, to import torch while the first job compiles, and is stopped in mid-task at the limit."""
    stop = threading.Event()
    alarm = threading.Timer(min(limit or math.inf, threading.TIMEOUT_MAX), stop.set)
    alarm.daemon = True
    try:
        with closing(Worker(DEVNULL, stop, _CHILD_VARIABLES)) as worker:
            alarm.start()
            worker.start()
            yield worker
    finally:
        alarm.cancel()


def run(
    jobs: Iterable[Job],
    report: Report,
    limit: float | None,
    wanted: Wanted,
    search: _search.Search = _search.search,
    *,
    is_program: bool = True,
    step: Callable[[], object] | None = None,
) -> None:
    """After Ctrl-C the report still says what is finished. `step` makes the jobs' calls, and may be called freely."""
    entries, budget = [Entry(job, untried(job, wanted)) for job in costliest_first(jobs)], Budget(limit)
    try:
        if is_program and wanted == "new":
            entries = as_noted(entries)
        if not any(entry.is_pending for entry in entries):
            return share_out(entries if is_program else [])
        _store.check_writable()
        with (
            tempfile.TemporaryDirectory(prefix="hpex_hidet-") as folder,
            _worker_for(limit) as worker,
            tqdm(total=len(entries), leave=False, bar_format=_BAR, miniters=0, mininterval=0.5) as bar,
        ):
            this = _Run(entries, budget, worker, Path(folder), bar, search)
            try:
                this.tune_program(report, step) if is_program else this.tune_each()
            except OutOfTime:
                pass
            finally:
                report.seconds = budget.elapsed()
                plans.forget()
    finally:
        report.cases[:] = [entry.case for entry in entries]
