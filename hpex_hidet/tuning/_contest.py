"""One job's track: it compiles schedules here, and has the child process check them and time those that are right."""

import math
import pickle
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hpex_hidet._runtime.isolation import Finding, Outcome, Task, Worker, one_line
from hpex_hidet.tuning import _child
from hpex_hidet.tuning._budget import Budget, OutOfTime
from hpex_hidet.tuning._building import in_parallel
from hpex_hidet.tuning._recorder import Job
from hpex_hidet.tuning._report import Candidate
from hpex_hidet.tuning._search import Samples

_FIRST_SECONDS = 600  # for the reference and the default, before anything is known of the call's cost
_LEAST_SECONDS, _PATIENCE = 10, 30  # a challenger hangs if it takes this long, and this many times the default's time
_UNFAIR = "it would gain at the next kernel's cost"


class Abandoned(Exception):
    """The job cannot be tuned, for the reason given."""


class Contest:
    """The child holds one subject at a time, so a contest is over once the next has begun."""

    def __init__(
        self, job: Job, worker: Worker, file: Path, budget: Budget, tell: Callable[[str], None], seconds: float
    ) -> None:
        """`file` carries the subject to the child, `tell` hears of each step, and `seconds` are the job's share."""
        assert job.subject
        self._job, self._subject, self._worker, self._file = job, job.subject, worker, file
        self._budget, self._tell, self._end = budget, tell, budget.spent() + seconds
        self.space, self.turn_seconds = job.space, math.nan
        self._losses: dict[int, tuple[Any, str]] = dict.fromkeys(job.subject.unfair, ("not run", _UNFAIR))
        self._samples: dict[int, list[float]] = defaultdict(list)
        self._check_seconds: dict[int, float] = {}
        self._is_open = False

    def time_default(self) -> float:
        """The seconds of one call, roughly. This or `begin` comes first."""
        self._compile([0])
        self._file.write_bytes(pickle.dumps(self._subject))
        self._step("timing")
        if not (outcome := self._ask(_child.cost, _FIRST_SECONDS)).is_good:
            self._lose(0, outcome.status, outcome.detail)
        self.turn_seconds = outcome.data.turn
        return float(outcome.data.call)

    def begin(self) -> None:
        self.time_default()
        self._check(0)

    def admit(self, numbers: Sequence[int]) -> list[int]:
        self._compile(self._still_in(numbers))
        for number in self._still_in(numbers):
            self._check(number)
        return self._still_in(numbers)

    def seconds_left(self) -> float:
        return max(self._end - self._budget.spent(), 0.0)

    def torch_seconds(self) -> float | None:
        """None if it cannot be timed, which does not spoil the job."""
        try:
            outcome = self._ask(_child.time_torch, _LEAST_SECONDS + _PATIENCE * self.turn_seconds)
        except (Abandoned, OutOfTime):
            return None
        return outcome.data if outcome.is_good else None

    def candidates(self) -> list[Candidate]:
        return [self._candidate(number) for number in range(len(self._job.space))]

    def _candidate(self, number: int) -> Candidate:
        schedule, samples = dict(self._job.space[number]), self._samples[number]
        if number in self._losses or not samples:
            return Candidate(schedule, *self._losses.get(number, ("not run", "")))
        return Candidate(schedule, "timed", "", statistics.median(samples), len(samples))

    def _still_in(self, numbers: Sequence[int]) -> list[int]:
        return [number for number in numbers if number not in self._losses]

    def _lose(self, number: int, status: str, detail: str) -> None:
        self._losses[number] = status, detail
        if number == 0:
            raise Abandoned(f"the default schedule {'is wrong' if status == 'wrong' else status}: {detail}")

    def _step(self, activity: str) -> None:
        self._budget.check()
        self._tell(activity)

    def _compile(self, numbers: Sequence[int]) -> None:
        self._step("compiling")
        with self._budget.compiling():
            for number, error in zip(numbers, in_parallel(self._subject.compile, numbers), strict=True):
                self._step("compiling")
                if error:
                    self._lose(number, "failed", one_line(error))

    def _ask(self, work: Callable[[], Finding], seconds: float) -> Outcome:
        """After any failure the worker is a new process, which has to open the subject again."""
        if not self._is_open:
            opening = partial(_child.open_subject, self._file, self._job.key.processors, self._job.gpu)
            if not (outcome := self._send(opening, _FIRST_SECONDS)).is_good:
                raise Abandoned(f"setting up the call {outcome.status}: {outcome.detail}")
        return self._send(work, seconds)

    def _send(self, work: Callable[[], Finding], seconds: float) -> Outcome:
        outcome = self._worker.run(Task(self._job.label, work, round(seconds)))
        if outcome.status == "not run":
            raise OutOfTime
        self._is_open = outcome.is_good
        return outcome

    def _slowest(self, number: int) -> float:
        """The most that a turn should take, as a check also runs the call."""
        return self._check_seconds.get(number, 0.0) + self.turn_seconds

    def _check(self, number: int) -> None:
        self._step("checking")
        seconds = _LEAST_SECONDS + _PATIENCE * self._slowest(0) if number else _FIRST_SECONDS
        outcome = self._ask(partial(_child.check, number), seconds)
        self._check_seconds[number] = outcome.seconds
        if not outcome.is_good:
            self._lose(number, outcome.data or outcome.status, outcome.detail)

    def _race(self, numbers: Sequence[int], rounds: int, seconds: float) -> Outcome:
        self._step("timing")
        a_round = sum(map(self._slowest, numbers))
        return self._ask(
            partial(_child.race, numbers, rounds, seconds), _LEAST_SECONDS + seconds + 3 * rounds * a_round
        )

    def measure(self, numbers: Sequence[int], rounds: int, seconds: float) -> Samples:
        while not (outcome := self._race(numbers := self._still_in(numbers), rounds, seconds)).is_good:
            self._find_culprits(numbers, rounds, seconds, outcome)
        for number, values in outcome.data.items():
            self._samples[number] += values
        return outcome.data

    def _find_culprits(self, numbers: Sequence[int], rounds: int, seconds: float, failure: Outcome) -> None:
        """A schedule has passed its check and broken later, so each runs alone."""
        for number in numbers:
            if not (outcome := self._race([number], rounds, seconds)).is_good:
                self._lose(number, outcome.status, outcome.detail)
        if self._still_in(numbers) == numbers:
            raise Abandoned(f"timing {failure.status}, though no schedule does so alone: {failure.detail}")
