"""What a kernel read from Python: globals, helpers, attributes."""

import functools
from collections.abc import Callable, Hashable, ItemsView, KeysView, MutableSequence, MutableSet, ValuesView
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy
from hidet.ir.mapping import TaskMapping

from hpex_hidet._watching import VALUES, Watch
from hpex_hidet.script._purity import call_pure

_CONTAINERS = dict, tuple, MutableSequence, MutableSet, KeysView, ValuesView, ItemsView
_WATCHED_WHOLE = int, float, str, tuple, range, dict, set, ModuleType, type(None)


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
        self._watch(key, reader, value := reader())
        return value

    def _watch(self, key: Hashable, reader: Callable[[], Any], value: Any) -> None:
        if key not in self._keys:
            self._keys.add(key)
            if type(value) in VALUES or isinstance(value, type | ModuleType | FunctionType | BuiltinFunctionType):
                self.add(reader, value)
            else:
                self.add(lambda: _snapshot(reader()), _snapshot(value))

    def call(self, call: functools.partial[Any]) -> Any:
        """Runs Python on compile-time values."""
        operands = getattr(call.func, "__self__", None), *call.args
        is_watched_already = all(isinstance(operand, _WATCHED_WHOLE) for operand in operands)
        value = call_pure(call)
        if isinstance(call.func, type) or (isinstance(call.func, BuiltinFunctionType) and is_watched_already):
            return value
        self._watch((id(call.func), repr((call.args, call.keywords))), call, value)
        return value
