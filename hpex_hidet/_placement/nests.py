"""Walking the containers that batches, arguments and optimizer state come in.

torch's pytree takes dataclasses and subclasses of dict for leaves, and rebuilds containers that have not changed.
"""

import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

_SEQUENCES = (tuple, list, deque, UserList)
_WHOLES = (Tensor, PackedSequence, nn.Module, type)


def _items(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """A container's keys and values, or None for a leaf."""
    if isinstance(value, _WHOLES):
        return None
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    if dataclasses.is_dataclass(value):
        return [(field.name, getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return vars(value).items() if isinstance(value, SimpleNamespace) else None


def _with_changes(container: Any, changes: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        items = [changes.get(index, item) for index, item in enumerate(container)]
        return type(container)(*items) if hasattr(container, "_fields") else type(container)(items)
    if isinstance(container, Mapping) and not isinstance(container, dict | UserDict):
        return type(container)({**container, **changes})  # type: ignore[call-arg]  # a copy would share its store
    # `torch.compile` traces the hooks, and cannot trace a copy of the built-in types.
    changed = type(container)(container) if type(container) in (dict, list) else copy.copy(container)
    for key, item in changes.items():
        if isinstance(container, (Mapping, *_SEQUENCES)):
            changed[key] = item
        else:
            object.__setattr__(changed, key, item)  # frozen dataclasses too
    return changed


def is_container(value: Any) -> bool:
    return _items(value) is not None


def map_leaves(function: Callable[[Any], Any], value: Any, outer: tuple[Any, ...] = ()) -> Any:
    """Changes no container: it copies those in which `function` replaces a leaf, and returns the others as they are."""
    if (items := _items(value)) is None:
        return function(value)
    if any(value is container for container in outer):
        raise ValueError(f"a container to be placed must not hold itself, got a {type(value).__name__} that does")
    outer = *outer, value
    changes = {key: mapped for key, item in items if (mapped := map_leaves(function, item, outer)) is not item}
    return _with_changes(value, changes) if changes else value


def leaves(value: Any) -> list[Any]:
    found: list[Any] = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, value)
    return found
