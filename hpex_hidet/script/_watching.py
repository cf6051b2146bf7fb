"""Notices when something that a kernel read from Python has changed: a global, a helper, an attribute."""

from collections.abc import Callable, Hashable, ItemsView, KeysView, MutableSequence, MutableSet, ValuesView
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy
from hidet.ir.mapping import TaskMapping

_UNCHANGING = (int, float, str, type(None), type, ModuleType, FunctionType, BuiltinFunctionType)


class _Same:
    """Compares by identity, whatever the object's own `==` would do."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return dict, _snapshot(list(value.items()))
    if isinstance(value, list | tuple | set):
        return [_snapshot(item) for item in value]
    if isinstance(value, MethodType):
        return value.__func__, _Same(value.__self__)
    if isinstance(value, TaskMapping):
        parts = [getattr(value, name, None) for name in ("outer", "inner", "ranks")]
        return type(value), [str(size) for size in value.task_shape], _snapshot(parts)
    if isinstance(value, BuiltinFunctionType):
        return value
    if isinstance(value, int | float | str | range) or getattr(value, "shape", None) == ():
        return type(value), repr(value.item() if hasattr(value, "item") else value)
    if isinstance(value, numpy.ndarray):
        return value.shape, value.dtype.str, value.tobytes()
    if isinstance(value, MutableSequence | MutableSet | KeysView | ValuesView | ItemsView):
        return type(value), _snapshot(list(value))
    return _Same(value)


class Watch:
    def __init__(self) -> None:
        self._reads: dict[Hashable, tuple[Callable[[], Any], Any, Any]] = {}

    def read(self, key: Hashable, reader: Callable[[], Any]) -> Any:
        value = reader()
        if key not in self._reads:
            self._reads[key] = reader, value if isinstance(value, _UNCHANGING) else self, _snapshot(value)
        return value

    def has_changed(self) -> bool:
        try:
            for reader, unchanging, snapshot in tuple(self._reads.values()):
                if (value := reader()) is not unchanging and _snapshot(value) != snapshot:
                    return True
        except Exception:  # it is gone, which translating the kernel again will report
            return True
        return False
