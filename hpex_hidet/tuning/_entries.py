"""What a run knows of each job: its time, its share of the program, and what has been stored for it."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from hpex_hidet._runtime.results import Result
from hpex_hidet.tuning import _search, _store
from hpex_hidet.tuning._recorder import Job, Wanted
from hpex_hidet.tuning._report import LEAST_SHARE, Case, Status

_LEAST_CASE_SECONDS = 0.5


@dataclass
class Entry:
    """A job, and what is known of it so far."""

    job: Job
    case: Case
    turn_seconds: float = 0.0
    result: Result | None = None
    """What this run has stored."""

    @property
    def is_pending(self) -> bool:
        return self.case.status == "unfinished"

    @property
    def needs_timing(self) -> bool:
        return self.case.status != "stored" and self.job.subject is not None and self.job.is_timeable

    def store(self, result: Result, status: Status) -> None:
        _store.save(result)
        self.result, self.case = result, replace(_with_result(self.case, result), status=status)

    def seconds(self, each: float | None = None) -> float:
        """Of all its calls, if a timed one takes `each`, or else what it takes now."""
        return self.case.calls * self.case.parts * (each or self.case.seconds or self.case.default_seconds or 0.0)

    @property
    def least_seconds(self) -> float:
        """That a search takes."""
        return max(_search.LEAST_TURNS * self.turn_seconds, _LEAST_CASE_SECONDS)


def _with_result(case: Case, result: Result) -> Case:
    return replace(case, schedule=dict(result.schedule), seconds=result.seconds, default_seconds=result.default_seconds)


def untried(job: Job, wanted: Wanted) -> Case:
    default, parts = dict(job.space[0]), job.subject.parts if job.subject else 1
    case = Case(job.key.kernel, job.label, job.key.device, job.calls, "unfinished", default, default, parts=parts)
    if job.obstacle:
        return replace(case, status="skipped", note=job.obstacle)
    return case if job.is_wanted(wanted) or not job.stored else replace(_with_result(case, job.stored), status="stored")


def share_out(entries: Sequence[Entry], step_seconds: float = 0.0) -> None:
    total = max(sum(entry.seconds() for entry in entries), step_seconds)
    for entry in entries:
        if entry.seconds():
            entry.case = replace(entry.case, share=entry.seconds() / total)


def skip_the_small(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.is_pending and entry.case.share is not None and entry.case.share < LEAST_SHARE:
            entry.case = replace(entry.case, status="skipped")


def note_the_skipped(entries: Sequence[Entry]) -> None:
    for entry in entries:
        if entry.case.status == "skipped" and (seconds := entry.case.default_seconds):
            job = entry.job
            _store.note_skipped(Result(job.key, job.space[0], job.label, seconds, seconds, time.time()))


def as_noted(entries: list[Entry]) -> list[Entry]:
    """If all that is left was skipped before and is still too small, nothing need be timed again."""
    noted = [replace(entry) for entry in entries]
    for entry in noted:
        if entry.needs_timing:
            entry.case = replace(entry.case, default_seconds=_store.seconds_when_skipped(entry.job.key))
    share_out(noted)
    skip_the_small(noted)
    return entries if any(entry.is_pending for entry in noted) else noted


def drop(entry: Entry, note: str, is_slower: bool) -> None:
    """Puts back what was stored before the run, unless that is the very pick, and it has slowed the step."""
    assert entry.result
    pick, earlier = entry.result, entry.job.stored
    if not earlier or (is_slower and earlier.schedule == pick.schedule):
        earlier = replace(pick, schedule=entry.job.space[0], seconds=pick.default_seconds)
    entry.case = replace(entry.case, note=note)
    # Only just later than the pick, so that what another process has stored since then still counts.
    entry.store(replace(earlier, measured_at=math.nextafter(pick.measured_at, math.inf)), "dropped")
