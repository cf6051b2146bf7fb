"""What a call may read besides its arguments. A graph is good for as long as none of it changes."""

import dis
import functools
import inspect
import itertools
import operator
import types
from collections import deque
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor, nn

from hpex_hidet.hpu.graphs._tape import is_plain
from hpex_hidet.hpu.graphs._trees import VALUES, is_plain_object

_LONGEST_WATCHED = 4096  # a longer container is data, such as a vocabulary
_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
_UNUSED_BY_FORWARD = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules", *_HOOKS}
_TRAITS = Tensor.data_ptr, Tensor.size, Tensor.stride, operator.attrgetter("requires_grad")


class Unwatched:
    """The graphs' own objects, which hang on the modules that they watch."""


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and type(old) in VALUES and old == new)


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> frozenset[str]:
    inner = [_global_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return frozenset(i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL").union(*inner)


class State:
    """The attributes of modules and of the objects that they hold, and the variables that a function refers to."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.ids: set[int] = set()
        self.modules: list[nn.Module] = []
        self.tensors: list[Tensor] = []
        self._containers: list[Collection[Any]] = []
        self._cells: list[types.CellType] = []
        self._globals: list[tuple[dict[str, Any], str]] = []
        for root in roots:
            self._visit_callable(root)
        self._containers, self._empty = list(filter(None, self._containers)), [c for c in self._containers if not c]
        self._lengths = list(map(len, self._containers))
        self._values, self._traits = self._current_values(), self._current_traits()

    def _visit_callable(self, root: Any) -> None:
        if isinstance(root, functools.partial):
            self._visit_callable(root.func)
            self._visit((root.args, root.keywords))
        elif isinstance(root, types.MethodType):
            self._visit_callable(root.__func__)
            self._visit(root.__self__)
        elif isinstance(root, types.FunctionType):
            self._visit_function(root)
        else:
            self._visit(root)

    def _visit_function(self, function: types.FunctionType) -> None:
        if wrapped := getattr(function, "__wrapped__", None):  # a decorator's own variables are not the model's
            self._visit_callable(wrapped)
            return
        if id(function) in self.ids or str(function.__module__).startswith("torch."):
            return
        self.ids.add(id(function))
        cells = [cell for cell in function.__closure__ or () if cell != types.CellType()]
        scope = function.__globals__
        names = [name for name in _global_names(function.__code__) if name in scope]
        self._cells += cells
        self._globals += [(scope, name) for name in names]
        for value in [*(cell.cell_contents for cell in cells), *map(scope.get, names)]:
            self._visit(value)

    def _visit(self, value: Any, *, enters_objects: bool = True) -> None:
        if type(value) in VALUES or id(value) in self.ids or isinstance(value, Unwatched):
            return
        if isinstance(value, Tensor):
            self.ids.add(id(value))
            self.tensors += [value] if is_plain(value) else []
        elif isinstance(value, nn.Module):
            self.ids.add(id(value))
            self.modules.append(value)
            self._containers.append(vars(value).values())
            self._visit_callable(inspect.getattr_static(type(value), "forward"))
            for name, attribute in vars(value).items():
                if name not in _UNUSED_BY_FORWARD:
                    self._visit(attribute)
        elif isinstance(value, dict | list | tuple | set | deque):
            if len(value) <= _LONGEST_WATCHED:
                self._visit_items(value, dict.values(value) if isinstance(value, dict) else value, enters_objects)
        elif enters_objects and is_plain_object(value) and type(value).__module__ != "logging":
            self._visit_items(value, vars(value).values(), enters_objects=False)

    def _visit_items(self, owner: object, items: Collection[Any], enters_objects: bool) -> None:
        if not isinstance(owner, tuple):
            self.ids.add(id(owner))
            self._containers.append(items)
        for item in items:
            self._visit(item, enters_objects=enters_objects)

    def _current_values(self) -> list[Any]:
        values = list(itertools.chain.from_iterable(self._containers))
        values += [cell.cell_contents for cell in self._cells]
        values += [scope.get(name) for scope, name in self._globals]
        return values

    def _current_traits(self) -> list[list[Any]]:
        return [list(map(trait, self.tensors)) for trait in _TRAITS]

    def keep_only(self, tensors: Iterable[Tensor]) -> None:
        """Watches the storage of these tensors from now on, in place of all that were found."""
        self.tensors = list({id(tensor): tensor for tensor in tensors}.values())
        self._traits = self._current_traits()

    def has_hooks_inside(self, root: object) -> bool:
        return any(getattr(module, name) for module in self.modules if module is not root for name in _HOOKS)

    def is_unchanged(self) -> bool:
        if any(self._empty) or list(map(len, self._containers)) != self._lengths:
            return False
        values = self._current_values()
        if not (all(map(operator.is_, self._values, values)) or all(map(_is_same, self._values, values))):
            return False
        return self._current_traits() == self._traits
