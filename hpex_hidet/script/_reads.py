"""What a kernel read from Python: globals, helpers, attributes."""

from collections.abc import Callable, Hashable, ItemsView, KeysView, MutableSequence, MutableSet, ValuesView
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy
from hidet.ir.mapping import TaskMapping

from hpex_hidet._watching import VALUES, Watch

_CONTAINERS = dict, tuple, MutableSequence, MutableSet, KeysView, ValuesView, ItemsView


def _snapshot(value: Any, outer: tuple[int, ...] = ()) -> Any:
    """Nested tuples of all in it that could change."""
    if type(value) in VALUES:
        return value
    if isinstance(value, _CONTAINERS) and id(value) not in outer:
        items, outer = value.items() if isinstance(value, dict) else value, (*outer, id(value))
        return type(value), *(_snapshot(item, outer) for item in items)
    if isinstance(value, TaskMapping):
        parts = [getattr(value, name, None) for name in ("outer", "inner", "ranks")]
        return type(value), tuple(map(str, value.task_shape)), _snapshot(parts)
    if isinstance(value, int | float | str) or getattr(value, "shape", None) == ():
        return type(value), repr(value.item() if hasattr(value, "item") else value)
    return (value.shape, value.dtype.str, value.tobytes()) if isinstance(value, numpy.ndarray) else value


class Reads(Watch):
    def __init__(self) -> None:
        super().__init__()
        self._keys: set[Hashable] = set()

    def read(self, key: Hashable, reader: Callable[[], Any]) -> Any:
        value = reader()
        if key not in self._keys:
            self._keys.add(key)
            if type(value) in VALUES or isinstance(value, type | ModuleType | FunctionType | BuiltinFunctionType):
                self.add(reader, value)
            else:
                self.add(lambda: _snapshot(reader()), _snapshot(value))
        return value
