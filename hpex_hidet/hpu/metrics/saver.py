"""Writing metrics to a file."""

import enum
import itertools
import json
import os
import textwrap
import threading
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any, Self

from hpex_hidet.hpu.metrics._metric import Metric

__all__ = ["MetricDumpFormat", "MetricDumpTrigger"]

_ARRAY_START, _ARRAY_END = b"[", b"\n]\n"


class _Choice(enum.StrEnum):
    @classmethod
    def _parse(cls, name: str, value: object) -> Self:
        try:
            return cls(str(value).strip().lower())
        except ValueError:
            raise ValueError(f"{name} must be one of {', '.join(cls)}, got {value!r}") from None


class MetricDumpFormat(_Choice):
    json = "json"
    text = "text"


class MetricDumpTrigger(_Choice):
    process_exit = "process_exit"
    mark_step = "mark_step"
    metric_change = "metric_change"
    user = "user"


def _as_json(entry: dict[str, Any]) -> str:
    return "\n" + textwrap.indent(json.dumps(entry, indent=2), "  ")


def _as_text(entry: dict[str, Any]) -> str:
    statistics = "".join(f"\t{key}: {value}\n" for key, value in entry["statistics"].items())
    return (
        f"Metric name: {entry['metric_name']}\nTriggered by: {entry['triggered_by']}\n"
        f"Generated on: {entry['generated_on']}\nStatistics:\n{statistics}\n"
    )


def _with_rank(path: Path) -> Path:
    rank = os.environ.get("RANK") or os.environ.get("OMPI_COMM_WORLD_RANK")
    return path.with_stem(f"{path.stem}-rank{rank}") if rank and rank.isdecimal() else path


def _create_beside_older(path: Path) -> Path:
    """Creates `path`, or the first of `path.1`, `path.2`... that is free. Two processes never get the same."""
    path.parent.mkdir(parents=True, exist_ok=True)
    candidate, numbers = path, itertools.count(1)
    while True:
        try:
            candidate.touch(exist_ok=False)
            return candidate
        except FileExistsError:
            candidate = path.with_name(f"{path.name}.{next(numbers)}")


class _MetricsFile:
    """A file that is created at the first dump and is whole after each, so that a killed process leaves it readable."""

    def __init__(self, name: str | os.PathLike[str], format: MetricDumpFormat) -> None:
        self._wanted, self._format = Path(name).expanduser().absolute(), format
        self._check_writable()
        self._forget()

    def _forget(self) -> None:
        """A forked child starts a file of its own."""
        self.path: Path | None = None
        self._lock = threading.RLock()

    def _check_writable(self) -> None:
        if self._wanted.is_dir():
            raise IsADirectoryError(f"cannot write metrics to {self._wanted}: it is a folder")
        folder = next(parent for parent in self._wanted.parents if os.path.lexists(parent))
        if not folder.is_dir():
            raise NotADirectoryError(f"cannot write metrics to {self._wanted}: {folder} is not a folder")
        if not os.access(folder, os.W_OK | os.X_OK):
            raise PermissionError(f"cannot write metrics to {self._wanted}: {folder} is not writable")

    def dump(self, metrics: Iterable[Metric], trigger: MetricDumpTrigger) -> None:
        common = {"triggered_by": trigger.value, "generated_on": datetime.now().isoformat()}
        entries = [{"metric_name": metric.name(), **common, "statistics": dict(metric.stats())} for metric in metrics]
        if not entries:
            return
        try:
            with self._lock:
                self.path = self.path or _create_beside_older(_with_rank(self._wanted))
                self._append(self.path, entries)
        except OSError as error:
            raise type(error)(f"cannot write metrics to {self.path or self._wanted}: {error.strerror}") from error

    def _append(self, path: Path, entries: list[dict[str, Any]]) -> None:
        with path.open("r+b") as file:
            size = file.seek(0, os.SEEK_END)
            if self._format is MetricDumpFormat.text:
                file.write("".join(map(_as_text, entries)).encode())
            else:
                file.seek(max(0, size - len(_ARRAY_END)))
                file.write((b"," if size else _ARRAY_START) + ",".join(map(_as_json, entries)).encode() + _ARRAY_END)
