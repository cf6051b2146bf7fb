"""Puts a function in the place of one of torch's, so that the rest of torch takes it for the original."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

import torch
from torch.jit import _builtins as script_builtins
from torch.nn.parameter import UninitializedTensorMixin  # type: ignore[attr-defined]
from torch.utils._device import _device_constructors

from hpex_hidet.gaudi import _cpython
from hpex_hidet.gaudi._imports import when_imported
from hpex_hidet.hpu._untraced import never_compiled

Function = Callable[..., Any]

_undos: list[ExitStack] = []


@contextmanager
def all_or_nothing() -> Iterator[None]:
    with ExitStack() as undo:
        _undos.append(undo)
        try:
            yield
        finally:
            _undos.pop()
        undo.pop_all()


def attempt(install: Callable[..., None], *arguments: Any) -> None:
    """A patch that does not fit this torch is left out, so that programs that do not need it still run."""
    try:
        with all_or_nothing():
            install(*arguments)
    except Exception as error:
        name = install.__module__.rpartition(".")[2]
        warnings.warn(f"Gaudi mode goes without its patch {name}, which failed its check: {error!r}", stacklevel=1)


def patch_on_import(name: str, install: Callable[[ModuleType], None]) -> None:
    """For a module that not every program imports."""
    when_imported(name, functools.partial(attempt, install))


def assign(owner: object, name: str, value: object) -> None:
    """Like `setattr`, for an attribute that must exist already."""
    _undos[-1].callback(setattr, owner, name, inspect.getattr_static(owner, name, None) or getattr(owner, name))
    setattr(owner, name, value)


def assign_in_builtin_type(kind: type, name: str, value: object) -> None:
    _undos[-1].callback(_cpython.set_in_builtin_type, kind, name, vars(kind).get(name))
    _cpython.set_in_builtin_type(kind, name, value)


def wrap_getter(kind: type, name: str, make_getter: Callable[[Function], Function]) -> None:
    """For a read-only attribute that is written in C."""
    descriptor = getattr(kind, name)
    _undos[-1].callback(
        _cpython.replace_getter(descriptor, never_compiled(make_getter(_cpython.getter_of(descriptor))))
    )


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
        wrapper = _cpython.as_builtin(wrapper) if inspect.isbuiltin(original) else wrapper
    else:
        wrapper.__module__, wrapper.__qualname__ = owner.__module__, f"{owner.__qualname__}.{name}"
    if owner is torch.Tensor:  # what dynamo traces for `Tensor.to(x, ...)`
        wrapper._torchdynamo_inline = lambda self, *arguments, **keywords: getattr(self, name)(*arguments, **keywords)  # type: ignore[attr-defined]
    _introduce(wrapper, original)
    assign(owner, name, wrapper)


def wrap_bound_method(owner: type, name: str, make_wrapper: Function) -> None:
    """For pybind11's classes, whose methods `wrap` can neither look up nor put back."""
    original = getattr(method := vars(owner)[name], "__func__", method)
    wrapper = make_wrapper(original)
    # By the frame's name, pybind11 tells a call of the base class's method from a call of a subclass's.
    wrapper.__code__ = wrapper.__code__.replace(co_name=name)
    setattr(owner, name, functools.update_wrapper(never_compiled(wrapper), original))


def replace_constructor(module: ModuleType, name: str, new: Function) -> None:
    """A constructor in C cannot be wrapped. So a subclass stands in, which has the same instances as the original.

    `new` is given the original class, or a subclass that the program has made.
    """
    kind = getattr(module, name)

    class SameInstances(type(kind)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(meant(cls), instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(meant(cls), subclass)

    def meant(cls: Any) -> Any:
        return kind if cls is stand_in else cls

    @never_compiled
    def construct(cls: type, *arguments: Any, **keywords: Any) -> Any:
        return new(meant(cls), *arguments, **keywords)

    stand_in = SameInstances(name, (kind,), {"__new__": construct, "__module__": module.__name__})
    assign(module, name, stand_in)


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
