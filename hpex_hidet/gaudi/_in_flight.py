"""Makes the first use of a tensor wait for the communication that it is in.

Until then the tensor has a subclass whose `__torch_function__` waits, so no other tensor pays anything.
"""

import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DisableTorchFunctionSubclass
from torch.nn import Parameter

from hpex_hidet.hpu._untraced import untraced

_READ_NO_VALUES = (
    "__get__ __hash__ __len__ dim element_size empty_like full_like get_device is_complex is_contiguous "
    "is_floating_point ndimension nelement new_empty new_full new_ones new_zeros numel ones_like rand_like randn_like "
    "record_stream requires_grad_ size storage_offset stride zeros_like"
)
_SELECTIONS = frozenset(["__getitem__", "__setitem__", "index_select"])

_lock = threading.RLock()
_flights: list["Flight"] = []
_views = weakref.WeakKeyDictionary[torch.UntypedStorage, list[weakref.ref[Tensor]]]()


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)


class _Span(NamedTuple):
    """The addresses from a tensor's first byte to just past its last."""

    start: int
    stop: int

    def meets(self, other: "_Span") -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)


def can_be_guarded(tensor: Tensor) -> bool:
    with DisableTorchFunctionSubclass():
        is_plain = type(tensor) in _GUARDED or type(tensor) in _UNGUARDED
        return is_plain and tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)


def _span(tensor: Tensor) -> _Span:
    with DisableTorchFunctionSubclass():
        if not can_be_guarded(tensor) or not tensor.numel():
            return _Span(0, 0)
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        return _Span(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


def _with_bases(tensors: list[Tensor]) -> list[Tensor]:
    with DisableTorchFunctionSubclass():
        bases = [tensor._base for tensor in tensors if tensor._base is not None]
    return list({id(tensor): tensor for tensor in tensors + bases}.values())


def have_unknown_views(tensors: list[Tensor]) -> bool:
    """Whether the memory can be reached other than through these tensors and those that they are views of."""
    with DisableTorchFunctionSubclass():
        storages = [tensor.untyped_storage()._cdata for tensor in _with_bases(tensors)]
    # A storage's Python object holds it too.
    return any(torch._C._storage_Use_Count(storage) > storages.count(storage) + 1 for storage in set(storages))


class Flight:
    """Communication that has been started on some tensors, and that nobody has waited for."""

    def __init__(self, tensors: list[Tensor], wait: Callable[[], object]) -> None:
        self.wait: Callable[[], object] = wait
        self._spans = [_span(tensor) for tensor in tensors]
        self._guarded: list[Tensor] = []
        with _lock:
            _flights.append(self)
            self.guard(_with_bases(tensors))

    def touches(self, tensor: Tensor) -> bool:
        return any(map(_span(tensor).meets, self._spans))

    def guard(self, tensors: Iterable[Tensor]) -> None:
        with _lock:
            for tensor in filter(self.touches, tensors if self in _flights else ()):
                tensor.__class__ = _GUARDED.get(type(tensor), type(tensor))
                self._guarded.append(tensor)

    def guard_every_view(self) -> None:
        """Torch keeps no list of a storage's tensors. Looking through all of Python's objects is slow, so it is done
        only when there are views that the last look did not find."""
        if not have_unknown_views(self._guarded):
            return
        with DisableTorchFunctionSubclass():
            storage = self._guarded[0].untyped_storage()
            views = [view for ref in _views.get(storage, ()) if (view := ref()) is not None]
            if have_unknown_views([*self._guarded, *views]):
                tensors = (value for value in gc.get_objects() if type(value) in _GUARDED or type(value) in _UNGUARDED)
                views = [
                    t for t in tensors if can_be_guarded(t) and any(_shares_storage(t, own) for own in self._guarded)
                ]
                _views[storage] = list(map(weakref.ref, views))
        self.guard(views)

    def is_selected(self, tensor: Tensor, select: Callable[[Tensor], Tensor]) -> bool:
        """Whether `select(tensor)` has any element that is in flight."""
        storage, width = tensor.untyped_storage(), tensor.element_size()
        is_in_flight = torch.zeros(storage.nbytes() // width, dtype=torch.bool, device=tensor.device)
        for span in filter(_span(tensor).meets, self._spans):
            is_in_flight[(span.start - storage.data_ptr()) // width : -((storage.data_ptr() - span.stop) // width)] = 1
        return bool(select(is_in_flight.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())).any())

    def release(self) -> None:
        with _lock:
            if self in _flights:
                _flights.remove(self)
            self.wait = lambda: None  # which lets the work and its tensors go
            while self._guarded:
                _unguard(self._guarded.pop())

    def land(self) -> None:
        """If the wait fails, the tensors stay guarded, and their next use fails too."""
        self.wait()
        self.release()


def _flights_of(tensors: list[Tensor]) -> list[Flight]:
    return [flight for flight in tuple(_flights) if any(map(flight.touches, tensors))]


def _unguard(tensor: Tensor) -> None:
    if not _flights_of([tensor]):
        tensor.__class__ = _UNGUARDED.get(type(tensor), type(tensor))


def wait_for(arguments: Any) -> None:
    for flight in _flights_of(list(tensors_in(arguments))) if _flights else ():
        flight.land()


@functools.cache
def _may_give_a_view(name: str) -> bool:
    operator = getattr(torch.ops.aten, name, None) if name.isidentifier() and not name.startswith("_") else None
    overloads = operator.overloads() if isinstance(operator, torch._ops.OpOverloadPacket) else ()
    return name == "__getitem__" or any(getattr(operator, overload).is_view for overload in overloads)


def _shares_storage(result: Any, tensor: Tensor) -> bool:
    return all(torch._C._is_alias_of(part, tensor) for part in tensors_in(result))  # type: ignore[attr-defined]


_MUST_WAIT = object()


def _without_waiting(function: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """The result, if it needs no value that is in flight. A rank may have to work that out before its peer can send."""
    name = getattr(function, "__name__", "")
    if name in _READ_NO_VALUES.split():
        return function(*arguments, **keywords)
    if not arguments or not isinstance(tensor := arguments[0], Tensor):
        return _MUST_WAIT
    if _flights_of(list(tensors_in((arguments[1:], keywords)))):
        return _MUST_WAIT
    if _may_give_a_view(name) and _shares_storage(view := function(*arguments, **keywords), tensor):
        return view

    def select(mask: Tensor) -> Tensor:
        return mask[arguments[1]] if name == "__setitem__" else function(mask, *arguments[1:], **keywords)

    if name in _SELECTIONS and not any(flight.is_selected(tensor, select) for flight in _flights_of([tensor])):
        return function(*arguments, **keywords)
    return _MUST_WAIT


@untraced
def _use(cls: type, function: Any, types: Any, arguments: tuple[Any, ...] = (), keywords: Any = None) -> Any:
    keywords = keywords or {}
    tensors = list(tensors_in((arguments, keywords)))
    flights = _flights_of(tensors)
    with DisableTorchFunctionSubclass():
        result = _without_waiting(function, arguments, keywords)
    if result is not _MUST_WAIT:
        for flight in flights:
            flight.guard(tensors_in(result))
        return result
    wait_for(tensors)
    for tensor in tensors:
        _unguard(tensor)
    return function(*arguments, **keywords)


_GUARDED: dict[type, type] = {
    kind: type(kind.__name__, (kind,), {"__torch_function__": classmethod(_use)}) for kind in (Tensor, Parameter)
}
_UNGUARDED = {guarded: kind for kind, guarded in _GUARDED.items()}
