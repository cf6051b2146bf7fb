"""Copies a function so that one global name means something else, in the copy alone."""

import functools
from types import CellType, FunctionType
from typing import Any


def with_global(function: Any, name: str, value: object) -> FunctionType | None:
    """A copy of `function`, with its decorators, that finds `value` under `name`. None if it never looks there."""
    if not isinstance(function, FunctionType):
        return None
    scope, cells = function.__globals__, function.__closure__ or ()
    if wrapped := getattr(function, "__wrapped__", None):
        inner = with_global(wrapped, name, value)
        if inner is None or not any(cell.cell_contents is wrapped for cell in cells):
            return None
        cells = tuple(CellType(inner) if cell.cell_contents is wrapped else cell for cell in cells)
    elif name in function.__code__.co_names:
        scope = {**scope, name: value}
        del scope["__name__"]  # or torch.compile would look globals up in the module of that name
    else:
        return None
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    # torch.compile and `inspect` follow `__wrapped__`, so it must not lead back to the original.
    del copy.__dict__["__wrapped__"]
    if wrapped:
        copy.__dict__["__wrapped__"] = inner
    return copy
