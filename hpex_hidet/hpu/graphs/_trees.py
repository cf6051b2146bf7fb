"""Takes arguments and results apart into tensors and a hashable outline, and builds results from an outline."""

import enum
import functools
import types
from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from hpex_hidet._watching import VALUES
from hpex_hidet.hpu.graphs._tape import NotCapturableError

_KNOWN_BY_IDENTITY = torch.nn.Module, type, enum.Enum, types.FunctionType, types.BuiltinFunctionType, types.MethodType
_VALUE, _TENSOR, _SEEN, _SAME, _TUPLE, _LIST, _SET, _SLICE, _OBJECT, _RARE = range(10)  # also in key.h


def _has_only_attributes(kind: Any) -> bool:
    if kind.__new__ not in (object.__new__, types.SimpleNamespace.__new__):
        return False
    return not any(vars(base).get("__slots__") for base in kind.__mro__)


def is_plain_object(value: object) -> bool:
    """Whether its attributes are all that it holds."""
    return _has_only_attributes(type(value)) and hasattr(value, "__dict__")


@functools.lru_cache(256)
def role_of(kind: type) -> int:
    """How `key.h` takes apart a value of this type, as `Tree` would. It leaves the rarer kinds to `Tree`."""
    if kind in VALUES:
        return _VALUE
    if kind in (Tensor, torch.nn.Parameter):
        return _TENSOR
    if issubclass(kind, tuple):
        return _TUPLE if kind is not PackedSequence and kind.__iter__ is tuple.__iter__ else _RARE
    is_special = issubclass(kind, _KNOWN_BY_IDENTITY) or kind.__module__ == "numpy"
    return _OBJECT if kind.__dictoffset__ and _has_only_attributes(kind) and not is_special else _RARE


class _Same:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __repr__(self) -> str:
        return f"<{id(self.value)}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.value is self.value


class Tree:
    """Objects met in the tree `after` are referred to by number, and those whose id is in `kept` as they are."""

    def __init__(self, value: Any, after: "Tree | None" = None, kept: Container[int] = ()) -> None:
        self.tensors: list[Tensor] = []
        self.callables: list[object] = []
        self.objects: list[object] = list(after.objects) if after else []
        self._numbers: dict[int, int] = dict(after._numbers) if after else {}
        self._kept = kept
        self.outline: Hashable = self._visit(value)

    def _each(self, values: Iterable[Any]) -> tuple[Hashable, ...]:
        return tuple(map(self._visit, values))

    def _visit(self, value: Any) -> Hashable:
        kind: Any = type(value)
        if kind in VALUES:
            return _VALUE, value, kind, kind is float and value == 0 and str(value)  # 1 == 1.0, and 0.0 == -0.0
        if isinstance(value, tuple) and kind is not PackedSequence:  # whose batch sizes are read behind torch's back
            return _TUPLE, kind, self._each(value)
        if id(value) in self._numbers:
            return _SEEN, self._numbers[id(value)]
        if id(value) in self._kept:
            return _SAME, _Same(value)
        if isinstance(value, _KNOWN_BY_IDENTITY):
            self.callables.append(value)
            return _SAME, _Same(value)
        if kind is slice:
            return _SLICE, self._each((value.start, value.stop, value.step))
        if kind.__module__ == "numpy" and isinstance(value, Hashable):  # a scalar
            return _VALUE, value, kind, value.tobytes()  # type: ignore[attr-defined]
        self._numbers[id(value)] = len(self.objects)
        self.objects.append(value)
        return self._visit_mutable(value, kind)

    def _visit_mutable(self, value: Any, kind: type) -> Hashable:
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return (_TENSOR,)
        if kind in (list, set):
            return _LIST if kind is list else _SET, self._each(value)
        if isinstance(value, dict) and not hasattr(value, "default_factory"):
            entries = self._each(value), self._each(value.values())
        elif is_plain_object(value):
            entries = (), ()
        else:
            raise NotCapturableError(f"its arguments or results hold a {kind.__name__}, which cannot be looked into")
        attributes = getattr(value, "__dict__", {})
        return _OBJECT, kind, *entries, tuple(attributes), self._each(attributes.values())


def build(outline: Any, objects: Iterable[object], tensors: Sequence[Tensor]) -> Any:
    """The value that an outline stands for, from other tensors and the objects of the tree that it came after."""
    return tensors[0] if outline[0] == _TENSOR else _Builder(objects, tensors).build(outline)


class _Builder:
    def __init__(self, objects: Iterable[object], tensors: Iterable[Tensor]) -> None:
        self._objects, self._tensors = list(objects), iter(tensors)

    def _each(self, outlines: Iterable[Any]) -> Iterator[Any]:
        return map(self.build, outlines)

    def _numbered(self, value: Any) -> Any:
        self._objects.append(value)
        return value

    def build(self, outline: Any) -> Any:
        tag = outline[0]
        if tag == _TENSOR:
            return self._numbered(next(self._tensors))
        if tag == _VALUE:
            return outline[1]
        if tag == _SEEN:
            return self._objects[outline[1]]
        if tag == _SAME:
            return outline[1].value
        if tag == _TUPLE:
            return getattr(outline[1], "_make", outline[1])(list(self._each(outline[2])))
        if tag == _SLICE:
            return slice(*self._each(outline[1]))
        if tag == _OBJECT:
            return self._object(*outline[1:])
        items = self._numbered([] if tag == _LIST else set())
        (items.extend if tag == _LIST else items.update)(self._each(outline[1]))
        return items

    def _object(self, kind: Any, keys: Any, values: Any, names: Any, attributes: Any) -> Any:
        value = self._numbered(kind.__new__(kind))
        store: Any = OrderedDict.__setitem__ if isinstance(value, OrderedDict) else dict.__setitem__
        for key, item in zip(list(self._each(keys)), self._each(values), strict=True):
            store(value, key, item)
        if names:
            vars(value).update(zip(names, self._each(attributes), strict=True))
        return value
