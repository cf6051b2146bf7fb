"""Streams and events."""

from typing import Any, Self

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet.hpu import _backends
from hpex_hidet.hpu._arguments import DeviceLike, device_index
from hpex_hidet.hpu._untraced import untraced


@untraced
class Stream:
    """A queue of work on the card. A lower `priority` runs sooner."""

    def __init__(self, device: DeviceLike = None, priority: int = 0) -> None:
        device_index(device)
        if not isinstance(priority, int):
            raise TypeError(f"priority must be an int, got {type(priority).__name__}")
        self._native: Any = _backends.current().new_stream(priority)

    @classmethod
    def _around(cls, native: Any) -> Self:
        stream = cls.__new__(cls)
        stream._native = native
        return stream

    @property
    def device(self) -> torch.device:
        """The real device, as for a tensor."""
        return self._native.device

    @property
    def device_index(self) -> int:
        """A process knows its card as number 0."""
        return 0

    @property
    def stream_id(self) -> int:
        """0 for the default stream."""
        return self._native.stream_id

    @property
    def priority(self) -> int:
        return self._native.priority

    @property
    def hpu_stream(self) -> int:
        """The driver's handle on a GPU, and `stream_id` on the host."""
        return getattr(self._native, "cuda_stream", self.stream_id)

    def id(self) -> int:
        return self.stream_id

    def query(self) -> bool:
        """Whether all the work given to the stream is done."""
        return self._native.query()

    def synchronize(self) -> None:
        self._native.synchronize()

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = Event() if event is None else _checked_event("event", event)
        event.record(self)
        return event

    def wait_event(self, event: "Event") -> None:
        """Makes the stream's later work wait for the event. The host does not wait."""
        _checked_event("event", event).wait(self)

    def wait_stream(self, stream: "AnyStream") -> None:
        """Makes the stream's later work wait for all that `stream` has been given so far."""
        self._native.wait_stream(_native_stream(stream))

    def __enter__(self) -> Self:
        context = StreamContext(self)
        context.__enter__()
        vars(self).setdefault("_entered", []).append(context)
        return self

    def __exit__(self, *exception: object) -> None:
        vars(self)["_entered"].pop().__exit__()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stream) and self.stream_id == other.stream_id

    def __hash__(self) -> int:
        return hash(self.stream_id)

    def __repr__(self) -> str:
        return f"<hpu.Stream device={self.device} stream_id={self.stream_id}>"


AnyStream = Stream | torch.Stream
"""Libraries hand over torch's own streams too."""


def _native_stream(stream: object) -> Any:
    if isinstance(stream, Stream):
        return stream._native
    if not isinstance(stream, torch.Stream):
        raise TypeError(f"stream must be an hpu.Stream, got {type(stream).__name__}")
    backend = _backends.current()
    if stream.device != backend.device:
        raise ValueError(f"stream must be on the card, {backend.device}, got one on {stream.device}")
    return backend.adopt_stream(stream)


def _native_or_current(stream: AnyStream | None) -> Any:
    return _backends.current().current_stream() if stream is None else _native_stream(stream)


@untraced
def current_stream(device: DeviceLike = None) -> Stream:
    """This thread's stream."""
    device_index(device)
    return Stream._around(_backends.current().current_stream())


@untraced
def default_stream(device: DeviceLike = None) -> Stream:
    device_index(device)
    return Stream._around(_backends.current().default_stream())


@untraced
def get_stream_info(stream: AnyStream) -> tuple[int, int]:
    """The card's number, and the stream's id."""
    stream = Stream._around(_native_stream(stream))
    return stream.device_index, stream.stream_id


@untraced
def set_stream(stream: AnyStream | None) -> None:
    """Sends this thread's later work to `stream`. None does nothing."""
    if stream is not None:
        _backends.current().set_stream(_native_stream(stream))


@untraced
class StreamContext:
    """`set_stream` for the length of a `with` block."""

    def __init__(self, stream: AnyStream | None) -> None:
        self.stream = stream
        self._native = None if stream is None else _native_stream(stream)
        self._outer: list[Any] = []

    def __enter__(self) -> None:
        if self._native is not None:
            backend = _backends.current()
            self._outer.append(backend.current_stream())
            backend.set_stream(self._native)

    def __exit__(self, *exception: object) -> None:
        if self._native is not None:
            _backends.current().set_stream(self._outer.pop())


@untraced
def stream(stream: AnyStream | None) -> StreamContext:
    return StreamContext(stream)


@untraced
def record_stream(tensor: Tensor, stream: AnyStream) -> None:
    """Keeps the tensor's memory from being used again until the work now on `stream` is done."""
    checks.is_tensor("tensor", tensor)
    native = _native_stream(stream)
    if tensor.is_cuda:
        torch._C.TensorBase.record_stream(tensor, native)  # Gaudi mode may send `Tensor.record_stream` here


@untraced
class Event:
    """A place in a stream, to wait for or to time."""

    def __init__(self, enable_timing: bool = False) -> None:
        self.enable_timing = bool(enable_timing)
        self._native: Any = _backends.current().new_event(self.enable_timing)
        self._is_recorded = False

    def record(self, stream: AnyStream | None = None) -> None:
        self._native.record(_native_or_current(stream))
        self._is_recorded = True

    def wait(self, stream: AnyStream | None = None) -> None:
        """Makes the stream's later work wait for the event. The host does not wait."""
        self._native.wait(_native_or_current(stream))

    def query(self) -> bool:
        """Whether the work before the event is done. True if it was never recorded."""
        return self._native.query()

    def synchronize(self) -> None:
        self._native.synchronize()

    def elapsed_time(self, end_event: "Event") -> float:
        """Milliseconds from this event to `end_event`. It waits for both."""
        events = {"this event": self, "end_event": _checked_event("end_event", end_event)}
        for name, event in events.items():
            if not event._is_recorded:
                raise RuntimeError(f"elapsed_time needs two recorded events, and {name} was never recorded")
            if not event.enable_timing:
                raise RuntimeError(f"elapsed_time needs events made with enable_timing=True, and {name} was not")
        self.synchronize()
        end_event.synchronize()
        return self._native.elapsed_time(end_event._native)

    def __repr__(self) -> str:
        return f"<hpu.Event {'recorded' if self._is_recorded else 'not recorded'}>"


def _checked_event(name: str, event: object) -> Event:
    if not isinstance(event, Event):
        raise TypeError(f"{name} must be an hpu.Event, got {type(event).__name__}")
    return event
