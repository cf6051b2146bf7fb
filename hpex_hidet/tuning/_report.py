"""What a tuning run found."""

import html
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from hpex_hidet._bench.report import time_text
from hpex_hidet.tuning import _plots
from hpex_hidet.tuning._tables import Table
from hpex_hidet.tuning._whole_step import StepGain

Status = Literal["tuned", "default", "dropped", "stored", "skipped", "failed", "unfinished"]

LEAST_SHARE = 0.01
"""A case with less of its program's time is skipped."""
_COUNTED_AS = {"default": "kept the default", "stored": "already stored"}


def _text(schedule: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in schedule.items())


@dataclass(frozen=True)
class Candidate:
    schedule: dict[str, Any]
    status: Literal["timed", "wrong", "failed", "crashed", "hung", "not run"]
    detail: str = ""
    seconds: float | None = None
    """The median of its rounds. A loser has few, so its time is rough."""
    rounds: int = 0


@dataclass(frozen=True)
class Case:
    """The calls of one kernel that share their dtypes, flags and shape bucket."""

    kernel: str
    label: str
    device: str
    calls: int
    status: Status
    default_schedule: dict[str, Any]
    schedule: dict[str, Any]
    default_seconds: float | None = None
    seconds: float | None = None
    note: str = ""
    candidates: Sequence[Candidate] = field(default=(), repr=False)
    """The kernel's whole space with the default first, if this run tuned the case."""
    torch_seconds: float | None = None
    """Of the whole op in PyTorch, if this run tuned the case."""
    share: float | None = None
    """Of the step's time if that was measured, and otherwise of all the kernels' time."""
    parts: int = 1
    """A call that is too large is timed on one of so many equal parts."""

    @property
    def tried(self) -> int:
        """How many schedules this run tried, with the default."""
        return sum(candidate.status != "not run" for candidate in self.candidates)

    @property
    def _is_too_small(self) -> bool:
        return self.status == "skipped" and self.share is not None and self.share < LEAST_SHARE

    @property
    def speedup(self) -> float | None:
        return self.default_seconds / self.seconds if self.default_seconds and self.seconds else None

    def _changes(self, schedule: dict[str, Any]) -> str:
        changed = {name: value for name, value in schedule.items() if value != self.default_schedule.get(name)}
        return _text(changed) or "default"

    def _row(self) -> list[str]:
        times = [
            time_text(seconds) if seconds else "-"
            for seconds in (self.torch_seconds, self.default_seconds, self.seconds)
        ]
        share = "-" if self.share is None else f"{self.share:.1%}"
        tried = f"{self.tried} of {len(self.candidates)}" if self.candidates else "-"
        start = [self.kernel, self.label, str(self.calls), share, tried, *times]
        if self.speedup is None:
            return [*start, "-", self.status]
        remark = {"stored": " (stored)", "dropped": " (pick dropped)"}.get(self.status, "")
        return [*start, f"{self.speedup:.2f}x", self._changes(self.schedule) + remark]

    def _notes(self) -> list[str]:
        lost = [candidate for candidate in self.candidates[1:] if candidate.status not in ("timed", "not run")]
        is_summed_up = self._is_too_small or self.status == "dropped"
        notes = [f"{self.status}, as {self.note}"] if self.note and not is_summed_up else []
        notes += [f"{self._changes(candidate.schedule)} {candidate.status}: {candidate.detail}" for candidate in lost]
        return [f"{self.kernel} {self.label}: {note}" for note in notes]


class Report(Table):
    """The default against the best schedule, for each case of a run. It shows itself as a table."""

    def __init__(self) -> None:
        self.cases: list[Case] = []
        self.seconds = 0.0
        self.step: StepGain | None = None
        """The measured gain of the whole step, if this run picked any schedule for a program."""

    @property
    def speedup(self) -> float | None:
        """Of all the recorded calls together, in their kernels' time alone."""
        default = sum(case.calls * case.parts * (case.default_seconds or 0) for case in self.cases)
        best = sum(case.calls * case.parts * (case.seconds or case.default_seconds or 0) for case in self.cases)
        return default / best if default else None

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        headers = ["Kernel", "Call", "Calls", "Share", "Tried", "PyTorch", "Default", "Best", "Gain", "Schedule"]
        return headers, [case._row() for case in self.cases]

    def _outcome(self, counts: Counter[Status]) -> list[str]:
        """What the run has changed, or why nothing."""
        alone = f"By each case's own race, the kernels are together {self.speedup or 1:.3f}x as fast."
        if self.step:
            return [alone, str(self.step)] if counts["tuned"] and not self.step.is_replay else [str(self.step)]
        if counts["dropped"]:
            return [f"The picks are not kept, as {next(case.note for case in self.cases if case.status == 'dropped')}."]
        if counts["tuned"] or counts["stored"]:
            untimed = counts["tuned"] and any(case.share for case in self.cases)
            return [alone, "The run ended before it had timed the whole step."] if untimed else [alone]
        if counts["default"]:
            others = sum(case.tried - 1 for case in self.cases if case.status == "default")
            return [f"Nothing changed, as none of the {others} other schedules that ran was clearly over 2% faster."]
        return []

    def _remarks(self) -> list[str]:
        if not self.cases:
            return ["No kernel was called, so there is nothing to tune."]
        counts = Counter(case.status for case in self.cases)
        outcomes = ", ".join(f"{count} {_COUNTED_AS.get(status, status)}" for status, count in counts.items())
        summary = (
            f"{len(self.cases)} {'case' if len(self.cases) == 1 else 'cases'} in {self.seconds:.0f} s: {outcomes}."
        )
        if counts["unfinished"]:
            summary += " Run it again to go on, or give it a larger budget."
        notes = [note for case in self.cases for note in case._notes()]
        if small := [case.share or 0 for case in self.cases if case._is_too_small]:
            notes.append(f"Skipped, as each has under 1% of the time: {len(small)}, with {sum(small):.1%} in all.")
        return [*notes, summary, *self._outcome(counts)]

    def __repr__(self) -> str:
        return "\n".join([*([super().__repr__(), ""] if self.cases else []), *self._remarks()])

    def _repr_html_(self) -> str:
        remarks = "<br>".join(map(html.escape, self._remarks()))
        return f"{super()._repr_html_() if self.cases else ''}<p>{remarks}</p>"

    def plot(self, ax: Any = None) -> Any:
        """Draws the default and the best time of each case, and returns matplotlib's axes."""
        if not (timed := [case for case in self.cases if case.speedup]):
            raise ValueError("the report has no timed case to plot")
        defaults, bests = [case.default_seconds or 0 for case in timed], [case.seconds or 0 for case in timed]
        return _plots.bars(
            [f"{case.kernel}\n{case.label}" for case in timed], {"default": defaults, "tuned": bests}, ax
        )
