"""Puts a function in the place of one of torch's, so that the rest of torch takes it for the original."""

import ctypes
import functools
import gc
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.jit import _builtins as script_builtins
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import _device_constructors

from hpex_hidet.hpu._untraced import never_compiled

Function = Callable[..., Any]

_undo = ExitStack()


@contextmanager
def all_or_nothing() -> Iterator[None]:
    with _undo:
        yield
        _undo.pop_all()


def assign(owner: object, name: str, value: object) -> None:
    """Like `setattr`, for an attribute that must exist already."""
    _undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def assign_in_builtin_type(kind: type, name: str, value: object) -> None:
    """Such a type refuses `setattr`. Its dict lies behind the proxy that `vars` gives."""
    check(sys.implementation.name == "cpython", "Python is CPython")
    (attributes,) = gc.get_referents(vars(kind))

    def put(value: object) -> None:
        attributes[name] = value
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(kind))

    _undo.callback(put, attributes[name])
    put(value)
    is_seen = getattr(kind, name) is getattr(value, "__func__", value)
    check(is_seen, f"`{kind.__name__}.{name}` can be replaced")


def _introduce(wrapper: Function, original: Function) -> None:
    """Adds the wrapper to the tables in which torch looks its own functions up."""
    if operator := script_builtins._find_builtin(original):
        script_builtins._register_builtin(wrapper, operator)
    if getattr(torch._C._VariableFunctions, wrapper.__name__, None) is original:  # `__torch_function__` is given these
        assign_in_builtin_type(type(torch._C._VariableFunctions), wrapper.__name__, staticmethod(wrapper))
    if original in _device_constructors():
        _device_constructors().add(wrapper)
    if original in UninitializedTensorMixin._allowed_methods:
        UninitializedTensorMixin._allowed_methods.append(wrapper)
    if "torch._dynamo" in sys.modules:  # if it is imported later, it finds the wrapper by name
        from torch._dynamo import trace_rules
        from torch._dynamo.variables.torch import TorchInGraphFunctionVariable, constant_fold_functions

        tables: list[Any] = [
            trace_rules.get_torch_obj_rule_map(),
            TorchInGraphFunctionVariable._get_handlers(),
            constant_fold_functions,
        ]
        for table in tables:
            if original in table:
                table[wrapper] = table[original]


def wrap(owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """Replaces the function or method `owner.name` with `make_wrapper(original)`."""
    original = getattr(owner, name)
    wrapper: Function = functools.update_wrapper(never_compiled(make_wrapper(original)), original)
    # Pickle and FX find a function again by these names.
    wrapper.__name__ = name
    if isinstance(owner, ModuleType):
        wrapper.__module__, wrapper.__qualname__ = owner.__name__, name
    else:
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    _introduce(wrapper, original)
    assign(owner, name, wrapper)


def translate(owner: Any, name: str, parameter: str, translation: Function, position: int | None = None) -> None:
    """Passes one argument of `owner.name` through `translation`. A function written in C needs its `position` given."""
    if position is None:
        parameters = inspect.signature(getattr(owner, name)).parameters
        is_keyword_only = parameters[parameter].kind is inspect.Parameter.KEYWORD_ONLY
        position = sys.maxsize if is_keyword_only else list(parameters).index(parameter)
    index = position

    def translating(original: Function) -> Function:
        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            if len(arguments) > index:
                arguments = *arguments[:index], translation(arguments[index]), *arguments[index + 1 :]
            elif parameter in keywords:
                keywords[parameter] = translation(keywords[parameter])
            return original(*arguments, **keywords)

        return wrapper

    wrap(owner, name, translating)


def check(holds: bool, expectation: str) -> None:
    if not holds:
        raise RuntimeError(f"expected that {expectation}, in torch {torch.__version__}")
