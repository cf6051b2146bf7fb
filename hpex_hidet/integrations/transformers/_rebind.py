"""Copies a function so that some global names mean something else, in the copy alone."""

import functools
import inspect
from collections.abc import Mapping
from types import CellType, FunctionType
from typing import Any


def globals_of(function: Any) -> dict[str, Any]:
    """Those that it names, beneath its decorators."""
    if not isinstance(inner := inspect.unwrap(function), FunctionType):
        return {}
    return {name: inner.__globals__[name] for name in inner.__code__.co_names if name in inner.__globals__}


def with_globals(function: Any, values: Mapping[str, object]) -> FunctionType | None:
    """A copy of `function`, with its decorators, that finds `values`. None if a decorator hides the way there."""
    if not isinstance(function, FunctionType):
        return None
    scope, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = with_globals(wrapped, values)
        if inner is None or not any(cell.cell_contents is wrapped for cell in cells):
            return None
        cells = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
    else:
        scope = {**scope, **values}
        scope.pop("__name__", None)  # or torch.compile would look globals up in the module of that name
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    # torch.compile and `inspect` follow `__wrapped__`, so it must not lead back to the original.
    del copy.__dict__["__wrapped__"]
    if wrapped:
        copy.__dict__["__wrapped__"] = inner
    return copy
