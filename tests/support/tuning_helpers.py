import os
import signal
import time
from collections import Counter
from dataclasses import dataclass
from functools import partial

import pytest

from hpex_hidet._runtime import cache, plans, tuned
from hpex_hidet._runtime.program import CompileError
from hpex_hidet._runtime.results import Key, Result
from hpex_hidet.tuning import _store
from hpex_hidet.tuning._recorder import Job, Recorder


@pytest.fixture
def own_results(tmp_path, monkeypatch):
    """An empty folder of tuning results, beside the usual compiled kernels."""
    (kernels := cache.folder()).mkdir(parents=True, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(kernels.resolve())
    monkeypatch.setenv("HPEX_HIDET_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(tuned, "_warned", set())
    with plans.override():  # forgets the plans, before and after
        yield tuned.folder()


def jobs_of(function, *arguments):
    recorder = Recorder("all")
    with plans.record(recorder.note):
        function(*arguments)
    return recorder.jobs


def store(job, schedule, measured_at=1.0):
    """As if tuning had found `schedule`."""
    _store.save(Result(job.key, schedule, job.label, 1.0, 2.0, measured_at))
    plans.forget()


_openings = Counter()


@dataclass
class Actor:
    """A subject whose schedules each play a role: a way to go wrong, or the milliseconds that a call takes."""

    roles: list
    label: str = "actor"
    work: float = 1.0
    in_torch: float | None = None
    roles_on_replay: list | None = None
    """What they are the third time that a process opens the subject."""

    parts, unfair = 1, ()

    def job(self, calls=1):
        key = Key("stage", 1, "actor", "1", self.label, ())
        return Job(key, [{"part": part} for part in self.roles], None, None, "", self, calls)

    def compile(self, number):
        if self.roles[number] == "does not compile":
            raise CompileError("no such type\nand a long log")

    def workbench(self):
        _openings[self.label] += 1
        if _openings[self.label] == 3:
            self.roles = self.roles_on_replay or self.roles
        return self

    def check(self, number):
        if (part := self.roles[number]) == "crashes":
            os.kill(os.getpid(), signal.SIGKILL)
        if part == "hangs":
            time.sleep(1000)
        return "off by one" if part == "is wrong" else None

    def calls(self, number):
        if self.roles[number] == "crashes later":
            return [partial(os.kill, os.getpid(), signal.SIGKILL)]
        return [partial(time.sleep, {"is wrong": 1, "hangs": 1e6}.get(role := self.roles[number], role) / 1000)]

    def calls_in_torch(self):
        return [partial(time.sleep, self.in_torch / 1000)] if self.in_torch else []
