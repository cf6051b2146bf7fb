"""Sees which Python runs while a call is recorded, and whether it writes anything out."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

from hpex_hidet._runtime.origin import is_library

_MACHINERY = {"torch", "numpy", "hpex_hidet", "_hpex_kernels", "hidet", "sympy", *sys.stdlib_module_names}
_WRITERS = {"print", "write", "writelines", "send", "sendall", "sendto", "put", "put_nowait"}


def _package(scope: Mapping[str, Any]) -> str:
    return str(scope.get("__name__")).partition(".")[0]


def is_machinery(scope: Mapping[str, Any]) -> bool:
    """Of a Python module's variables. These are caches and logs, and torch's settings are in a call's key."""
    if (package := _package(scope)) not in _MACHINERY:
        return False
    return package not in sys.stdlib_module_names or is_library(package, scope.get("__file__") or "<frozen>")


def _is_on_behalf_of_the_call(frame: FrameType | None) -> bool:
    """Through the standard library, as logging is, and not through our own compiler."""
    while frame and is_machinery(frame.f_globals):
        if _package(frame.f_globals) not in sys.stdlib_module_names:
            return False
        frame = frame.f_back
    return True


def can_trace() -> bool:
    """A thread has one profile function, and a profiler's could not be put back."""
    return sys.getprofile() is None


class Tracer:
    """Calls `on_code` before each function first runs on this thread, with its code and its global variables."""

    def __init__(self, on_code: Callable[[CodeType, dict[str, Any]], None]) -> None:
        self._on_code = on_code
        self._seen: dict[int, CodeType] = {}
        self._importing: FrameType | None = None
        self.has_written = False

    def __call__(self, frame: FrameType, event: str, function: Any) -> None:
        if self._importing:
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call":
            if (code := frame.f_code).co_name == "_find_and_load":
                self._importing = frame
            elif id(code) not in self._seen:
                self._seen[id(code)] = code
                if not is_machinery(frame.f_globals):
                    self._on_code(code, frame.f_globals)
        elif event == "c_call" and function.__name__ in _WRITERS:
            is_io = function is print or type(getattr(function, "__self__", None)).__module__ not in (
                "builtins",
                "numpy",
                "torch",
            )
            self.has_written |= is_io and _is_on_behalf_of_the_call(frame)

    def __enter__(self) -> None:
        sys.setprofile(self)

    def __exit__(self, *_: object) -> None:
        if sys.getprofile() is self:
            sys.setprofile(None)


@contextmanager
def paused() -> Iterator[None]:
    if not isinstance(tracer := sys.getprofile(), Tracer):
        yield
        return
    sys.setprofile(None)
    try:
        yield
    finally:
        sys.setprofile(tracer)
