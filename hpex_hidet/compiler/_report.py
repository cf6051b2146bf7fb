"""What the backend has found in the graphs that it was given."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tabulate import tabulate
from torch._guards import CompileContext, TraceId


class Entry(NamedTuple):
    kind: str
    place: str
    """The model's file and line."""
    reason: str
    """Why it was left to Inductor, if it was."""


class Report:
    """`replaced` and `left` count what was recognised, by kind. Printed, it adds the lines and the reasons."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = Counter(entries)
        self.replaced = Counter(entry.kind for entry in self._entries.elements() if not entry.reason)
        self.left = Counter(entry.kind for entry in self._entries.elements() if entry.reason)

    def __repr__(self) -> str:
        rows = [
            (kind, count, place, f"left, as {reason}" if reason else "replaced")
            for (kind, place, reason), count in sorted(self._entries.items())
        ]
        return tabulate(rows, ["Found", "Times", "At", "Outcome"]) if rows else "The backend has recognised nothing."


_entries = Counter[Entry]()


_latest: dict[TraceId, list[Entry]] = {}


def record(entries: list[Entry]) -> None:
    """Dynamo may start a frame again after the backend has seen it, and then the new attempt counts in its place."""
    if trace := CompileContext.current_trace_id():
        for earlier in [one for one in _latest if one != trace]:
            if earlier.compile_id == trace.compile_id and earlier.attempt < trace.attempt:
                _entries.subtract(_latest[earlier])
            del _latest[earlier]
        _latest.setdefault(trace, []).extend(entries)
    _entries.update(entries)


def report(*, clear: bool = False) -> Report:
    """Covers each graph that this process has compiled. With `clear`, the next report starts from here."""
    made = Report(_entries.elements())
    if clear:
        _entries.clear()
        _latest.clear()
    return made
