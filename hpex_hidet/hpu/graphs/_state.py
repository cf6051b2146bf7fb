"""What a call may read besides its arguments. A graph is good for as long as none of it changes."""

import dis
import functools
import inspect
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any

import numpy
from torch import Tensor, jit, nn
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

from hpex_hidet._runtime.origin import is_library
from hpex_hidet._watching import VALUES, Watch
from hpex_hidet.hpu.graphs._tape import is_plain
from hpex_hidet.hpu.graphs._trees import is_plain_object

_LONGEST_UNNAMED = 4096  # a longer container is data, such as a vocabulary, and is watched only if some code names it
_LONGEST_WATCHED = 65536  # looking through more before each replay would cost what the graph saves
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_REGISTRIES = {"_parameters", "_buffers", "_modules", *_HOOKS}
_BOOKKEEPING = vars(nn.Module()).keys()
_CALLED_UNNAMED = {"forward", "backward", "__call__", "__init__", "__getitem__"}
_TRAITS = Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("requires_grad")


class Unwatched:
    """The graphs' own objects, which hang on the modules that they watch."""


@functools.lru_cache(2048)
def _names(code: types.CodeType, *opnames: str) -> frozenset[str]:
    inner = [_names(constant, *opnames) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname in opnames).union(*inner)


def _is_the_programs(value: object) -> bool:
    """Of a function, a class or a Python module. A library's variables are its caches and logs, and not the model's."""
    if isinstance(value, types.FunctionType):
        return not is_library(value.__globals__.get("__name__") or "", value.__code__.co_filename)
    name = value.__name__ if isinstance(value, types.ModuleType) else str(value.__module__)
    scope = getattr(sys.modules.get(name), "__dict__", {})
    return name == "__main__" or not is_library(name, scope.get("__file__") or "<frozen>")


class State(Watch):
    """The attributes of modules and of the objects that they hold, and whatever the program's code names from there."""

    def __init__(self, roots: Iterable[object]) -> None:
        super().__init__()
        self.ids: set[int] = set()
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._instances: list[object] = []
        self.too_long: str | None = None
        """Describes a container that some code names, and that is not watched."""
        self._put_off: list[tuple[str, object]] = []
        """Long containers, each with the attribute that holds it, which no code has named yet."""
        self._functions: set[tuple[types.FunctionType, bool]] = set()
        self._module_classes: set[type] = set()
        self._attribute_names = set(_CALLED_UNNAMED)
        self._scopes: dict[int, tuple[object, set[str]]] = {}
        """Objects of which only the attributes that some code names are watched, and the names watched so far."""
        for root in roots:
            self._visit_callable(root, is_entry=True)
        self._visit_items(_global_forward_pre_hooks.values(), _global_forward_hooks.values())
        while self._visit_named_attributes() or self._visit_named_data():
            pass
        del self._scopes, self._functions, self._put_off
        self._classes = list(map(type, self._instances))
        self._traits = self._current_traits()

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
            if _is_the_programs(value) or (is_entry and not wrapped and not str(value.__module__).startswith("torch.")):
                self._visit_function(value, is_near=is_entry)

    def _visit_function(self, function: types.FunctionType, *, is_near: bool) -> None:
        code, scope = function.__code__, function.__globals__
        self._attribute_names |= _names(code, "LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        readers = [partial(getattr, cell, "cell_contents") for cell in cells]
        for read in [*readers, *(partial(scope.get, name) for name in _names(code, "LOAD_GLOBAL") if name in scope)]:
            self._watch(read, is_near=is_near)
        self._visit((function.__defaults__, function.__kwdefaults__))

    def _watch(self, read: Callable[[], object], *, is_near: bool = False) -> None:
        self.add(read, value := read())
        self._visit(value, is_near=is_near)

    def _visit(self, value: Any, *, is_near: bool = False, under: str | None = None) -> None:
        """Every attribute of a near object, such as a module's `config`, is watched. `under` names that attribute."""
        if type(value) in VALUES or id(value) in self.ids or isinstance(value, Unwatched):
            return
        if isinstance(value, Tensor):
            self.ids.add(id(value))
            self.tensors += [value] if is_plain(value) else []
            self._add_scope(value)
        elif isinstance(value, nn.Module):
            self._visit_module(value)
        elif isinstance(value, dict | list | tuple | set | deque | numpy.ndarray):
            self._visit_container(value, is_near, under)
        elif isinstance(value, types.FunctionType | types.MethodType | partial | staticmethod | classmethod):
            self._visit_callable(value, is_entry=False)
        elif isinstance(value, property):
            self._visit(value.fget)
        elif isinstance(value, type | types.ModuleType):
            for scope in filter(_is_the_programs, value.__mro__ if isinstance(value, type) else [value]):
                self._add_scope(scope)
        elif type(value).__module__ != "logging":
            self._visit_object(value, is_near)

    def _visit_module(self, module: nn.Module) -> None:
        self.ids.add(id(module))
        self.modules.append(module)
        self._instances.append(module)
        self.add_items(vars(module).values())
        self._visit_forward(type(module))
        self._visit(type(module))
        if isinstance(module, jit.ScriptModule):  # whose attributes are in C++
            self._watch(partial(getattr, module, "training", None))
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
        elif isinstance(container, tuple):
            for item in container:
                self._visit(item, is_near=is_near, under=under)
        elif length > _LONGEST_WATCHED:
            self.too_long = f"a {type(container).__name__} of {length} items"
        elif isinstance(container, numpy.ndarray):
            self.add(container.tobytes, container.tobytes())
        else:
            self.ids.add(id(container))
            parts = (dict.keys(container), dict.values(container)) if isinstance(container, dict) else (container,)
            self._visit_items(*parts, is_near=is_near, under=under)

    def _visit_object(self, value: object, is_near: bool) -> None:
        self._visit(type(value))
        if is_near and is_plain_object(value):
            self.ids.add(id(value))
            self._instances.append(value)
            self.add_items(vars(value).values())
            for name, attribute in vars(value).items():
                self._visit(attribute, under=name)
        elif is_plain_object(value) or _is_the_programs(type(value)):
            self._instances.append(value)
            self._add_scope(value)

    def _visit_items(self, *containers: Collection[Any], is_near: bool = False, under: str | None = None) -> None:
        for container in containers:
            self.add_items(container)
            for item in container:
                self._visit(item, is_near=is_near, under=under)

    def _add_scope(self, owner: object) -> None:
        self._scopes.setdefault(id(owner), (owner, set()))

    def _visit_named_attributes(self) -> bool:
        """Returns whether there were any, as each may lead to more code and more objects."""
        count = len(self._readers)
        for owner, watched in list(self._scopes.values()):
            readers = _attribute_readers(owner)
            for name in (readers.keys() & self._attribute_names) - watched:
                watched.add(name)
                self._watch(readers[name])
        return len(self._readers) > count

    def _visit_named_data(self) -> bool:
        named = [container for name, container in self._put_off if name in self._attribute_names]
        self._put_off = [each for each in self._put_off if each[0] not in self._attribute_names]
        for container in named:
            self._visit(container)
        return bool(named)

    def _current_traits(self) -> list[list[Any]]:
        return [list(map(trait, self.tensors)) for trait in _TRAITS]

    def keep_only(self, tensors: Iterable[Tensor]) -> None:
        """Watches the storage of these tensors from now on, in place of all that were found."""
        self.tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._traits = self._current_traits()

    def has_hooks_inside(self, root: object) -> bool:
        return any(getattr(module, name) for module in self.modules if module is not root for name in _HOOKS)

    def has_changed(self) -> bool:
        if super().has_changed() or list(map(type, self._instances)) != self._classes:
            return True
        return self._current_traits() != self._traits


def _attribute_readers(owner: object) -> dict[str, Callable[[], object]]:
    """For what the object itself stores, or may come to in place of its class. Reading a property could do anything."""
    stored = getattr(owner, "__dict__", {})
    defaults = [name for base in type(owner).__mro__ if _is_the_programs(base) for name in vars(base)]
    readers: dict[str, Callable[[], object]] = {name: partial(stored.get, name) for name in (*stored, *defaults)}
    for base in type(owner).__mro__:
        members = vars(base).items() if "__slots__" in vars(base) else ()
        slots = [name for name, member in members if isinstance(member, types.MemberDescriptorType)]
        readers |= {name: partial(getattr, owner, name, None) for name in slots}
    return readers
