"""Counts that run from the start of the process, whoever comes to read them. They only ever grow."""

import os
import threading
from collections import Counter
from collections.abc import Callable
from typing import Literal

Column = Literal["compilations", "microseconds", "fallbacks", "hits", "loads"]
Counts = Counter[tuple[Column, str]]
"""By column, and then by the name of a recipe or an op."""

watchers: list[Callable[[Column], None]] = []
"""Each is told of every change."""

_counts = Counts()
_awaiting_first_launch: set[str] = set()
_lock = threading.RLock()  # autograd's threads count too
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def read() -> Counts:
    with _lock:
        return _counts.copy()


def _count(column: Column, name: str) -> None:
    with _lock:
        _counts[column, name] += 1
    for watcher in watchers:
        watcher(column)


def count_compilation(recipe: str, seconds: float) -> None:
    with _lock:
        _counts["microseconds", recipe] += round(seconds * 1e6)
    _awaiting_first_launch.add(recipe)
    _count("compilations", recipe)


def count_load(recipe: str) -> None:
    """The process needed a program for the first time, whether it was on disk or not."""
    _count("loads", recipe)


def count_launch(recipe: str) -> None:
    """A hit, unless the recipe had to be compiled for it."""
    if recipe in _awaiting_first_launch:
        _awaiting_first_launch.discard(recipe)
    else:
        _count("hits", recipe)


def count_fallback(op: str) -> None:
    _count("fallbacks", op)
