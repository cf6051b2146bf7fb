"""How to read each kind of Python object, so that a change to it shows."""

import array
import inspect
import pickle
import random
import sys
import threading
import types
import weakref
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy
import torch

from hpex_hidet._runtime.origin import is_library
from hpex_hidet.hpu.graphs._tracing import is_machinery

BUFFERS = numpy.ndarray, bytearray, array.array, memoryview
MAPPINGS = dict, types.MappingProxyType

Readers = dict[str, Callable[[], object]]


def is_the_programs(value: object) -> bool:
    """Of a function, a class or a Python module. A library's code is too much to follow, so only what runs counts."""
    if isinstance(value, types.FunctionType):
        return not is_library(value.__globals__.get("__name__") or "", value.__code__.co_filename)
    name = value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)
    scope = getattr(sys.modules.get(name), "__dict__", {})
    return name == "__main__" or not is_library(name, scope.get("__file__") or "<frozen>")


def is_watched_code(value: object) -> bool:
    """Of a Python module, a class or an instance."""
    if isinstance(value, types.ModuleType):
        return not is_machinery(vars(value))
    module = sys.modules.get(name := str(value.__module__))
    return not is_machinery(getattr(module, "__dict__", {"__name__": name}))


def parts_of(container: Any) -> tuple[Collection[Any], ...]:
    if not isinstance(container, MAPPINGS):
        return (container,)
    if isinstance(container, OrderedDict):  # whose order is not its dict's
        return OrderedDict.keys(container), dict.values(container)
    kind: Any = dict if isinstance(container, dict) else type(container)
    return kind.keys(container), kind.values(container)


def contents_of(buffer: Any) -> tuple[object, bytes]:
    return getattr(buffer, "shape", None), buffer.tobytes() if isinstance(buffer, numpy.ndarray) else bytes(buffer)


def is_opaque(kind: type) -> bool:
    """Whether an extension module keeps its state."""
    compiled = (base for base in kind.__mro__ if isinstance(vars(base).get("__new__"), types.BuiltinFunctionType))
    return is_watched_code(kind) and any(map(is_watched_code, compiled))


def hidden_state_reader(value: object) -> Callable[[], object] | None:
    """For the standard objects whose state is in no attribute."""
    if isinstance(value, weakref.ref):
        return value
    if isinstance(value, ContextVar):
        return partial(value.get, None)
    if isinstance(value, threading.local):
        return lambda: tuple(vars(value).items())
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate
    if isinstance(value, numpy.random.Generator | numpy.random.RandomState):
        return partial(pickle.dumps, value)
    return None


def _frozen(value: Any) -> object:
    if isinstance(value, dict):
        return _frozen(list(value.items()))
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value


def scripted_attributes(module: Any) -> object:
    attributes = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    return _frozen([value for _, value in attributes if not isinstance(value, torch.ScriptModule)])


def attribute_readers(owner: object) -> Readers:
    """For what the object itself stores, or may come to in place of its class. Reading a property could do anything."""
    stored = getattr(owner, "__dict__", {})
    defaults = [name for base in type(owner).__mro__ if is_watched_code(base) for name in vars(base)]
    readers: Readers = {name: partial(stored.get, name) for name in (*stored, *defaults)}
    for base in type(owner).__mro__:
        members = vars(base).items() if "__slots__" in vars(base) else ()
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        readers |= {name: partial(getattr, owner, name, None) for name in slots}
    if isinstance(owner, type) and not is_the_programs(owner):
        fixed = {*getattr(owner, "__dataclass_fields__", ()), *(name for name in stored if name.startswith("__"))}
        return {name: read for name, read in readers.items() if name not in fixed or inspect.isfunction(read())}
    return readers
