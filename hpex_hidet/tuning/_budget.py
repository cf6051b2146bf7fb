"""The time that a run may take."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class OutOfTime(Exception):
    """The budget is spent."""


class Budget:
    """A user's `limit` ends the run, even in mid-task. Without one nothing does, and compiling is not counted."""

    def __init__(self, limit: float | None) -> None:
        self.limit, self._started = limit, time.monotonic()
        self._excused = 0.0

    def elapsed(self) -> float:
        return time.monotonic() - self._started

    def spent(self) -> float:
        return self.elapsed() - self._excused

    def check(self) -> None:
        if self.limit is not None and self.elapsed() > self.limit:
            raise OutOfTime

    @contextmanager
    def compiling(self) -> Iterator[None]:
        started = self.elapsed()
        try:
            yield
        finally:
            if self.limit is None:
                self._excused += self.elapsed() - started
