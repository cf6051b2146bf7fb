"""A model's attribute may refer to the model, as a wrapped `forward` does. The copy's must refer to the copy."""

import functools
import operator
from contextlib import suppress
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn

_TRANSPARENT = FunctionType, MethodType, functools.partial
"""The callables whose parts can be read. Any other `forward`, such as a graph's, stands for the copy's."""


class Rebinder:
    """Called on a value, it gives one that refers to the copy's parts. That is the value itself if none is in it."""

    def __init__(self, model: nn.Module, copy: nn.Module) -> None:
        self._twins: dict[int, Any] = {id(model): copy}
        self._visited: list[Any] = []  # which keeps their ids from being reused
        for parts in (nn.Module.named_modules, nn.Module.named_parameters, nn.Module.named_buffers):
            copies = dict(parts(copy))
            self._twins |= {id(part): copies[name] for name, part in parts(model) if name in copies}
        if callable(wrapper := vars(model).get("forward")) and not isinstance(wrapper, _TRANSPARENT):
            self._twins[id(wrapper)] = copy.forward

    def __call__(self, value: Any) -> Any:
        if id(value) not in self._twins:
            self._visited.append(value)
            self._twins[id(value)] = value  # until it is done, in case it holds itself
            self._twins[id(value)] = self._rebuilt(value)
        return self._twins[id(value)]

    def _cell(self, cell: CellType) -> CellType:
        with suppress(ValueError):  # an empty one
            if (contents := self(cell.cell_contents)) is not cell.cell_contents:
                return CellType(contents)
        return cell

    def _function(self, function: FunctionType) -> FunctionType:
        closure, defaults = tuple(map(self._cell, function.__closure__ or ())), self(function.__defaults__)
        if defaults is function.__defaults__ and all(map(operator.is_, closure, function.__closure__ or ())):
            return function
        twin = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(self(vars(function)))
        return twin

    def _rebuilt(self, value: Any) -> Any:
        make: Any
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType):
            parts, make = [value.__func__, value.__self__], lambda parts: MethodType(*parts)
        elif type(value) is functools.partial:
            parts, make = [value.func, value.args, value.keywords], lambda p: functools.partial(p[0], *p[1], **p[2])
        elif type(value) is dict:
            parts, make = list(value.values()), lambda parts: dict(zip(value, parts, strict=True))
        elif type(value) in (list, tuple):
            parts, make = value, type(value)
        else:
            return value
        rebound = list(map(self, parts))
        return value if all(map(operator.is_, rebound, parts)) else make(rebound)
