"""Runs code when a module has been imported, so that Gaudi mode need not import what a program does not use."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_waiting: dict[str, list[Callable[[ModuleType], object]]] = {}


class _Finder:
    """For `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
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


_finder = _Finder()


def when_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Calls `action` with the module, now if it is there already."""
    if name in sys.modules:
        action(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _waiting.setdefault(name, []).append(action)
