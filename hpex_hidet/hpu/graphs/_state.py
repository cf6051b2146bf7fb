"""What a call may read besides its arguments. A graph is good for as long as none of it changes."""

import functools
import gc
import inspect
import operator
import sys
import types
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, MappingView
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, jit, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hpex_hidet._runtime.origin import is_library
from hpex_hidet._watching import VALUES, Watch
from hpex_hidet.hpu.graphs._bytecode import read_names
from hpex_hidet.hpu.graphs._native.library import library
from hpex_hidet.hpu.graphs._native.watch import NativeWatch
from hpex_hidet.hpu.graphs._readers import (
    BUFFERS,
    MAPPINGS,
    Readers,
    attribute_readers,
    contents_of,
    hidden_state_reader,
    is_opaque,
    is_the_programs,
    is_watched_code,
    parts_of,
    scripted_attributes,
)
from hpex_hidet.hpu.graphs._tape import is_plain
from hpex_hidet.hpu.graphs._tracing import is_machinery
from hpex_hidet.hpu.graphs._trees import is_plain_object

_LONGEST_UNNAMED = 4096  # a longer container is data, such as a vocabulary, and is watched only if some code names it
_LONGEST_WATCHED = 65536  # looking through more before each replay would cost what the graph saves
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_REGISTRIES = {"_parameters", "_buffers", "_modules", *_HOOKS}
_BOOKKEEPING = vars(nn.Module()).keys()
_CALLED_UNNAMED = {"forward", "backward", "__call__", "__init__", "__getitem__"}
_FORM = operator.attrgetter("shape", "dtype", "device")
_TRAITS: tuple[Any, ...] = Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("requires_grad", "dtype")
_CONTAINERS: tuple[type, ...] = *MAPPINGS, *BUFFERS, list, tuple, set, deque, MappingView


class Unwatched:
    """The graphs' own objects, which hang on the modules that they watch."""


class State(Watch):
    """The attributes of modules and of the objects that they hold, and whatever code names from there."""

    def __init__(self, roots: Iterable[object]) -> None:
        super().__init__()
        self.ids: set[int] = set()
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._traits: list[list[Any]] = [[] for _ in _TRAITS]
        self._instances: list[object] = []
        self._classes: list[type] = []
        self._is_settled = False
        self._native: NativeWatch | None = None
        self.copied_bytes = 0
        self.unwatchable: str | None = None
        """Describes something that some code names, and that is not watched."""
        self._put_off: list[tuple[str, object]] = []
        """Long containers and iterators, each with the attribute that holds it, which no code has named yet."""
        self._functions: set[tuple[types.FunctionType, bool]] = set()
        self._if_run: dict[types.CodeType, list[Callable[[], None]]] = {}
        """What to watch if a library's function runs. Most never do, and each reader costs every replay time."""
        self._ran: set[types.CodeType] = set()
        self._globals: set[tuple[int, str]] = set()
        self._module_classes: set[type] = set()
        self._attribute_names = set(_CALLED_UNNAMED)
        self._names_any_data = self._names_any_attribute = False
        self._scopes: dict[int, tuple[object, Readers]] = {}
        """Objects of which only the attributes that some code names are watched, and those not watched so far."""
        for root in roots:
            self._visit_callable(root, is_entry=True)
        self._visit_items(_global_forward_pre_hooks.values(), _global_forward_hooks.values())
        self._visit_all_named()

    def add_code(self, code: types.CodeType, scope: dict[str, Any]) -> None:
        """For code that is about to run."""
        self._ran.add(code)
        with torch._C.DisableTorchFunction():
            known = self._progress()
            self._visit_code(code, scope, is_near=False)
            for watch in self._if_run.pop(code, ()):
                watch()
            if known != self._progress():
                self._visit_all_named()

    def _progress(self) -> tuple[int, ...]:
        sizes = map(len, (self._readers, self._attribute_names, self._scopes, self.ids))
        return *sizes, self._names_any_data, self._names_any_attribute

    def _visit_all_named(self) -> None:
        while self._visit_named_attributes() or self._visit_named_data():
            pass
        self._classes += map(type, self._instances[len(self._classes) :])
        for trait, known in zip(_TRAITS, self._traits, strict=True):
            known += map(trait, self.tensors[len(known) :])

    def _visit_callable(self, value: Any, *, is_entry: bool) -> None:
        """An entry, such as a `forward`, is looked into even if it is a library's."""
        if isinstance(value, partial):
            self._visit_callable(value.func, is_entry=is_entry)
            self._visit((value.args, value.keywords), is_near=is_entry)
        elif isinstance(value, types.MethodType):
            self._visit_callable(value.__func__, is_entry=is_entry)
            self._visit(value.__self__, is_near=is_entry)
        elif isinstance(value, staticmethod | classmethod):
            self._visit_callable(value.__func__, is_entry=is_entry)
        elif not isinstance(value, types.FunctionType):
            self._visit(value, is_near=is_entry)
        elif (value, is_entry) not in self._functions:
            self._functions.add((value, is_entry))
            if wrapped := getattr(value, "__wrapped__", None):
                self._visit_callable(wrapped, is_entry=is_entry)
            if is_the_programs(value) or (is_entry and not wrapped and not str(value.__module__).startswith("torch.")):
                self._visit_function(value, is_near=is_entry)
            else:
                self._once_run(value, partial(self._visit_function, value, is_near=False))

    def _once_run(self, function: types.FunctionType, watch: Callable[[], None]) -> None:
        if function.__code__ in self._ran:
            watch()
        else:
            self._if_run.setdefault(function.__code__, []).append(watch)

    def _add_variable(self, read: Callable[[], object]) -> object:
        value = read()
        if isinstance(value, types.FunctionType) and not (is_machinery(value.__globals__) or is_the_programs(value)):
            self._once_run(value, partial(self.add, read, value))
        else:
            self.add(read, value)
        return value

    def _visit_function(self, function: types.FunctionType, *, is_near: bool) -> None:
        self._visit_code(function.__code__, function.__globals__, is_near=is_near)
        self._add_scope(function)
        is_own = is_the_programs(function)
        for cell in function.__closure__ or ():
            if cell != types.CellType():
                if is_own or not callable(cell.cell_contents):  # a decorator keeps its function
                    self.add(partial(getattr, cell, "cell_contents"), cell.cell_contents)
                self._visit(cell.cell_contents, is_near=is_near)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if (value := getattr(function, name)) and is_own:
                self.add(partial(getattr, function, name), value)
            self._visit(value)

    def _visit_code(self, code: types.CodeType, scope: dict[str, Any], *, is_near: bool) -> None:
        names = read_names(code)
        is_own = not is_library(scope.get("__name__") or "", code.co_filename)
        self._attribute_names |= names.attributes
        self._names_any_data |= names.computes_attributes
        self._names_any_attribute |= names.computes_attributes and is_own
        if names.computes_variables and is_own:
            self.unwatchable = "globals() or eval()"
        for name in names.variables & scope.keys():
            if (id(scope), name) not in self._globals:
                self._globals.add((id(scope), name))
                self._add_variable(partial(scope.get, name))
            self._visit(scope[name], is_near=is_near)
        for name in names.imports & sys.modules.keys():
            self._visit(sys.modules[name])

    def _watch(self, read: Callable[[], object], *, is_near: bool = False) -> None:
        self.add(read, value := read())
        self._visit(value, is_near=is_near)

    def _visit(self, value: Any, *, is_near: bool = False, under: str | None = None) -> None:
        """Every attribute of a near object, such as a module's `config`, is watched. `under` names that attribute."""
        if type(value) in VALUES or id(value) in self.ids:
            return
        if isinstance(value, Unwatched):
            self._visit_callable(getattr(value, "__wrapped__", None), is_entry=True)
        elif isinstance(value, Tensor):
            self._visit_tensor(value)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, _CONTAINERS):
            self._visit_container(value, is_near, under)
        elif isinstance(value, types.FunctionType | types.MethodType | partial | staticmethod | classmethod):
            self._visit_callable(value, is_entry=False)
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            self._visit(None if isinstance(value.__self__, types.ModuleType) else value.__self__, under=under)
        elif isinstance(value, property):
            self._visit(value.fget)
        elif isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] in ("torch", "numpy"):
            self._add_scope(value)
        elif isinstance(value, functools._lru_cache_wrapper):
            self._visit_memo(value)
        elif isinstance(value, type | types.ModuleType):
            for scope in filter(is_watched_code, value.__mro__ if isinstance(value, type) else [value]):
                self._add_scope(scope)
        elif read := hidden_state_reader(value):
            self.ids.add(id(value))
            self._watch(read)
        elif (isinstance(value, Iterator) and not is_plain_object(value)) or is_opaque(type(value)):
            self._refuse(f"a {type(value).__name__}", value, under)
        elif type(value).__module__ != "logging":
            self._visit_object(value, is_near or isinstance(value, UserDict | UserList | ChainMap))

    def _refuse(self, description: str, value: object, under: str | None) -> None:
        if under is None:
            self.unwatchable = description
        else:
            self._put_off.append((under, value))

    def _visit_memo(self, memo: Any) -> None:
        """What it has cached may be an object that changes, such as the program's settings."""
        self.ids.add(id(memo))
        if is_watched_code(memo):
            for held in gc.get_referents(memo):
                self._visit(tuple(held.values()) if isinstance(held, dict) else held)

    def _visit_tensor(self, tensor: Tensor) -> None:
        self.ids.add(id(tensor))
        self._add_scope(tensor)
        if is_plain(tensor):
            self.tensors.append(tensor)
        elif is_traceable_wrapper_subclass(tensor):  # which is no more than its attributes
            self.add(partial(vars, tensor), vars(tensor))
            self._visit_items(vars(tensor).values())
        elif not (tensor.is_nested or nn.parameter.is_lazy(tensor)):
            self.add(partial(_FORM, tensor), _FORM(tensor))

    def _visit_module(self, module: nn.Module) -> None:
        self.ids.add(id(module))
        self.modules.append(module)
        self._instances.append(module)
        self.add_items(vars(module).values())
        self._visit_forward(type(module))
        self._visit(type(module))
        if isinstance(module, jit.ScriptModule):  # whose attributes are in C++
            self._watch(partial(scripted_attributes, module))
            self._visit(tuple(module.children()))
        for name, attribute in vars(module).items():
            if name in _REGISTRIES and isinstance(attribute, dict):
                self._visit_items(attribute.values())
            elif name not in _BOOKKEEPING:
                self._visit(attribute, is_near=True, under=name)

    def _visit_forward(self, kind: type) -> None:
        for base in kind.__mro__:
            if base not in self._module_classes:
                self._module_classes.add(base)
                self.add(read := partial(vars(base).get, "forward"), read())
        self._visit_callable(inspect.getattr_static(kind, "forward"), is_entry=True)

    def _visit_container(self, container: Any, is_near: bool, under: str | None) -> None:
        length = container.size if isinstance(container, numpy.ndarray) else len(container)
        if length > _LONGEST_UNNAMED and under is not None:
            self._put_off.append((under, container))
            return
        if hasattr(container, "__dict__") and is_watched_code(type(container)):
            self._visit(type(container))
            self._add_scope(container)
        if isinstance(container, tuple):
            for item in container:
                self._visit(item, is_near=is_near, under=under)
        elif length > _LONGEST_WATCHED:
            self.unwatchable = f"a {type(container).__name__} of {length} items"
        elif isinstance(container, BUFFERS):
            self.ids.add(id(container))
            self.add(partial(contents_of, container), contents := contents_of(container))
            self.copied_bytes += len(contents[-1])
            if isinstance(container, numpy.ndarray) and container.dtype == object:
                self._visit(tuple(container.flat))
        else:
            self.ids.add(id(container))
            self.copied_bytes += 8 * length if length > _LONGEST_UNNAMED else 0
            self._visit_items(*parts_of(container), is_near=is_near, under=under)

    def _visit_object(self, value: object, is_near: bool) -> None:
        self._visit(type(value))
        if is_near and is_plain_object(value):
            self.ids.add(id(value))
            self._instances.append(value)
            self.add_items(vars(value).values())
            for name, attribute in vars(value).items():
                self._visit(attribute, under=name)
        elif id(value) not in self._scopes and (is_plain_object(value) or is_watched_code(type(value))):
            self._instances.append(value)
            self._add_scope(value)

    def _visit_items(self, *containers: Collection[Any], is_near: bool = False, under: str | None = None) -> None:
        for container in containers:
            self.add_items(container)
            for item in container:
                self._visit(item, is_near=is_near, under=under)

    def _add_scope(self, owner: object) -> None:
        if id(owner) not in self._scopes:
            self._scopes[id(owner)] = owner, attribute_readers(owner)

    def _visit_named_attributes(self) -> bool:
        """Returns whether there were any, as each may lead to more code and more objects."""
        count = len(self._readers)
        for owner, readers in list(self._scopes.values()):
            names = readers.keys() & self._attribute_names
            if self._names_any_attribute and (not isinstance(owner, type | types.ModuleType) or is_the_programs(owner)):
                names.update(name for name in readers if not name.startswith("__"))
            is_shallow = bool(names) and isinstance(owner, types.ModuleType) and not is_watched_code(owner)
            for name in names:
                value = self._add_variable(readers.pop(name))
                if not is_shallow or isinstance(value, types.ModuleType):  # of torch's, only that it is not replaced
                    self._visit(value)
        return len(self._readers) > count

    def _visit_named_data(self) -> bool:
        named = {name for name, _ in self._put_off if self._names_any_data or name in self._attribute_names}
        found = [value for name, value in self._put_off if name in named]
        self._put_off = [each for each in self._put_off if each[0] not in named]
        for value in found:
            self._visit(value)
        return bool(found)

    def _current_traits(self) -> list[list[Any]]:
        return [list(map(trait, self.tensors)) for trait in _TRAITS]

    def keep_only(self, tensors: Iterable[Tensor]) -> None:
        """Ends the search. Watches the storage of these tensors from now on, and only the form of the others."""
        used = {id(tensor): tensor for tensor in tensors}
        for tensor in self.tensors:
            if id(tensor) not in used:
                self.add(partial(_FORM, tensor), _FORM(tensor))
        self.tensors = list(used.values())
        self._traits = self._current_traits()
        del self._scopes, self._functions, self._if_run, self._ran, self._globals, self._put_off
        del self._attribute_names, self.ids
        self._is_settled = True

    def has_hooks_inside(self, root: object) -> bool:
        return any(getattr(module, name) for module in self.modules if module is not root for name in _HOOKS)

    def has_changed(self) -> bool:
        if self._native:
            return self._native.has_changed(None)
        if super().has_changed() or list(map(type, self._instances)) != self._classes:
            return True
        if self._current_traits() != self._traits:
            return True
        if self._is_settled and (native := library()):
            readers, lengths = zip(self._readers, self._answers, strict=True), [*self._lengths, *[0] * len(self._empty)]
            containers = zip(self._containers + self._empty, lengths, strict=True)
            instances = zip(self._instances, self._classes, strict=True)
            self._native = NativeWatch(native, readers, containers, self._items, instances, self.tensors)
        return False
