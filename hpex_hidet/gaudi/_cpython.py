"""What only CPython's C interface can do: change types that are written in C, and make built-in functions."""

import ctypes
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p, py_object, pythonapi
from types import GetSetDescriptorType, ModuleType
from typing import Any

_IMMUTABLE, _FLAGS_WORD = 1 << 8, 21  # a type's flag, and where its flags lie
_NEW_SLOT, _DEFINITION_WORD = 65, 5  # where a descriptor points to its definition
_TAKES_KEYWORDS, _TAKES_ONE = 0x3, 0x8

_definitions: list[ctypes.Structure] = []
"""CPython keeps only their addresses."""

_get_slot = ctypes.PYFUNCTYPE(c_void_p, py_object, c_int)(("PyType_GetSlot", pythonapi))
_new_descriptor = ctypes.PYFUNCTYPE(py_object, py_object, c_void_p)(("PyDescr_NewGetSet", pythonapi))
_new_builtin = ctypes.PYFUNCTYPE(py_object, c_void_p, py_object, py_object)(("PyCFunction_NewEx", pythonapi))


def set_in_builtin_type(kind: type, name: str, value: object) -> None:
    """Such a type refuses `setattr` because of one flag, which this clears for a moment. None deletes."""
    flags = ctypes.c_ulong.from_address(id(kind) + _FLAGS_WORD * ctypes.sizeof(c_void_p))
    if sys.implementation.name != "cpython" or flags.value != kind.__flags__:
        raise RuntimeError("expected that Python is CPython")
    was_immutable = flags.value & _IMMUTABLE
    flags.value &= ~_IMMUTABLE
    try:
        delattr(kind, name) if value is None else setattr(kind, name, value)
    finally:
        flags.value |= was_immutable


def constructor_of(kind: type) -> Callable[[type, tuple[Any, ...], dict[str, Any]], Any]:
    """The C function behind `__new__`. Once that is replaced, the original would only call its replacement."""
    return ctypes.PYFUNCTYPE(*[py_object] * 4)(_get_slot(kind, _NEW_SLOT))


class _GetSetDef(ctypes.Structure):
    _fields_ = ("name", c_char_p), ("get", c_void_p), ("set", c_void_p), ("doc", c_char_p), ("closure", py_object)


def _definition_of(descriptor: GetSetDescriptorType) -> c_void_p:
    return c_void_p.from_address(id(descriptor) + _DEFINITION_WORD * ctypes.sizeof(c_void_p))


def getter_of(descriptor: Any) -> Callable[[Any], Any]:
    """Reads an attribute that is written in C as it is now, whatever `replace_getter` does later."""
    return _new_descriptor(descriptor.__objclass__, _definition_of(descriptor)).__get__


def replace_getter(descriptor: Any, getter: Callable[[Any], Any]) -> Callable[[], None]:
    """Torch knows such descriptors by type and identity, so this one stays. Returns what undoes the change.

    Its C function becomes `PyObject_GetAttr`, and the closure that it is given is the name of a hidden property.
    """
    pointer, hidden = _definition_of(descriptor), sys.intern(f"_{descriptor.__name__}_in_gaudi_mode")
    before = pointer.value
    if ctypes.cast(before or 0, ctypes.POINTER(c_char_p))[0] != descriptor.__name__.encode():
        raise RuntimeError("expected that Python is CPython")
    get = ctypes.cast(pythonapi.PyObject_GetAttr, c_void_p)
    _definitions.append(
        _GetSetDef(descriptor.__name__.encode(), get, None, (descriptor.__doc__ or "").encode(), hidden)
    )
    set_in_builtin_type(descriptor.__objclass__, hidden, property(getter))
    pointer.value = ctypes.addressof(_definitions[-1])
    return lambda: setattr(pointer, "value", before)


class _MethodDef(ctypes.Structure):
    _fields_ = ("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p)


def builtin_of_one_argument(function: Any) -> Callable[[Any], Any]:
    """From a library's `PyObject *function(PyObject *unused, PyObject *argument)`."""
    _definitions.append(_MethodDef(function.__name__.encode(), ctypes.cast(function, c_void_p), _TAKES_ONE, None))
    return _new_builtin(ctypes.addressof(_definitions[-1]), None, None)


def as_builtin(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same function, but a class that holds it does not make it a method.

    Its C function is `PyObject_Call`, and its `self` is what to call. That is a module, so that it pickles by name.
    """
    call = ctypes.cast(pythonapi.PyObject_Call, c_void_p)
    definition = _MethodDef(function.__name__.encode(), call, _TAKES_KEYWORDS, (function.__doc__ or "").encode())
    _definitions.append(definition)
    owner = type("Owner", (ModuleType,), {"__call__": staticmethod(function)})
    return _new_builtin(ctypes.addressof(definition), owner(function.__module__), function.__module__)
