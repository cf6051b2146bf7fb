"""Gathers the calls that a program makes into jobs: one for each kernel, problem and shape bucket."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from hpex_hidet._ops._core import capture
from hpex_hidet._runtime import results, tuned
from hpex_hidet._runtime.recording import OpCall, Origin, Site
from hpex_hidet._runtime.results import Fields, Key, Result
from hpex_hidet.tuning._builtin import BuiltinSubject, Call
from hpex_hidet.tuning._subject import Subject

Wanted = Literal["new", "all", "none"]
"""Which jobs will be tuned: those that have no stored result, all, or none."""
ONE_SCHEDULE = "the kernel has only one schedule"


@dataclass
class Job:
    key: Key
    space: Sequence[Fields]
    gpu: int | None
    stored: Result | None
    """What the job's calls use now."""
    obstacle: str
    """Why it cannot be tuned, if it cannot."""
    subject: Subject | None = None
    """From the first call. A user's kernel has one only if it will be tuned, since making it takes a while."""
    calls: int = 0

    @property
    def label(self) -> str:
        if self.subject:
            return self.subject.label
        return self.stored.label if self.stored else f"sizes up to {list(self.key.bucket)}"

    @property
    def is_timeable(self) -> bool:
        """Whether its time counts towards its program's, even if it cannot be tuned."""
        return self.obstacle in ("", ONE_SCHEDULE)

    def is_wanted(self, wanted: Wanted) -> bool:
        return not self.obstacle and (wanted == "all" or (wanted == "new" and not self.stored))


def costliest_first(jobs: Iterable[Job]) -> list[Job]:
    return sorted(jobs, key=lambda job: -job.calls * (job.subject.work if job.subject else 0))


def _obstacle(site: Site, schedules: int) -> str:
    if site.device.target.kind == "emulator":
        return "the emulator's time says nothing of a GPU's"
    if schedules == 1:
        return ONE_SCHEDULE
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic mode always takes the default"
    return ""


def _subject(site: Site, origin: Origin | Call, is_wanted: bool) -> Subject | None:
    if callable(origin):
        return origin() if is_wanted else None
    call = Call.of(origin) if isinstance(origin, OpCall) else origin
    return BuiltinSubject(call, site.kernel.name, site.problem, site.device.target)


class Recorder:
    def __init__(self, wanted: Wanted) -> None:
        self.wanted = wanted
        self._jobs: dict[tuple[Key, bool], Job] = {}
        self._lock = threading.RLock()  # autograd runs each GPU's backward on a thread of its own

    @property
    def jobs(self) -> list[Job]:
        return list(self._jobs.values())

    def note(self, site: Site, origin: Origin | Call, calls: int = 1) -> Job | None:
        """A new call is left out during a graph capture, where reading its tensors would spoil the graph."""
        identity = tuned.key_for(site), torch.are_deterministic_algorithms_enabled()
        with self._lock:
            if identity not in self._jobs:
                if capture.is_under_way():
                    return None
                self._jobs[identity] = self._new_job(identity[0], site, origin)
            self._jobs[identity].calls += calls
            return self._jobs[identity]

    def _new_job(self, key: Key, site: Site, origin: Origin | Call) -> Job:
        space = [results.fields_of(schedule) for schedule in site.kernel.space(site.problem, site.device.target)]
        stored = tuned.result_for(site)
        if stored and tuned.number_in(space, stored) is None:
            stored = None
        job = Job(key, space, getattr(site.device, "index", None), stored, _obstacle(site, len(space)))
        job.subject = _subject(site, origin, job.is_wanted(self.wanted))
        return job
