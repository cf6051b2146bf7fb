"""Gaudi mode's one hook into Python's imports, so that it need not import what a program does not use."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Search = Callable[[str, Sequence[str] | None], ModuleSpec | None]
"""From a module's name and its package's path."""

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


def _find_awaited(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if not (actions := _waiting.pop(name, None)):
        return None
    try:
        spec = importlib.util.find_spec(name)
    finally:
        _waiting[name] = actions  # this may be only a search
    if spec and spec.loader:
        loader: Any = spec.loader
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            for action in _waiting.pop(module.__name__, ()):
                action(module)

        loader.exec_module = execute_and_act
    return spec


_searches: list[Search] = [_find_awaited]


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return next(filter(None, (search(name, path) for search in _searches)), None)


def install(*searches: Search) -> None:
    """They come before Python's own."""
    _searches.extend(searches)
    sys.meta_path.insert(0, _Finder())


def when_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Calls `action` with the module, now if it is there already."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _waiting.setdefault(name, []).append(action)
