"""Tells the tuner which kernels are called, and how to make each call again."""

import os
import pkgutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from _hpex_kernels.kernel import Kernel
from hpex_hidet._runtime.device import Device

SPOOL_VARIABLE = "HPEX_HIDET_SPOOL"
"""Set for the programs that `hpex-hidet tune` starts. It names the folder that they report their calls to."""


class Site(NamedTuple):
    """All that a schedule is chosen from."""

    kernel: Kernel[Any, Any]
    problem: Any
    device: Device
    sizes: tuple[int, ...]


class OpCall(NamedTuple):
    """A call of one of our own ops, with the caller's tensors."""

    op: str
    arguments: dict[str, Any]


Origin = OpCall | Callable[[], Any]
"""For a user's kernel, a function that gives a `tuning._subject.Subject`. It is called before the launch, or never."""
Listener = Callable[[Site, Origin], None]

listeners: list[Listener] = []
"""While there is one, no plan and no shortcut is kept, so that every call is seen. Join with `plans.record`."""


class _Current(threading.local):
    origin: Origin | None = None


_current = _Current()


@contextmanager
def coming_from(origin: Origin | None) -> Iterator[None]:
    """Each plan that this thread asks for meanwhile counts as one call."""
    previous, _current.origin = _current.origin, origin
    try:
        yield
    finally:
        _current.origin = previous


def publish(site: Site) -> None:
    if origin := _current.origin:
        with coming_from(None):  # a listener may run a user's reference, and so more ops
            for listener in tuple(listeners):
                listener(site, origin)


if _spool := os.environ.get(SPOOL_VARIABLE):
    # The tuner imports the ops, which are importing this module, so it has to wait for the first call.
    listeners.append(lambda *call: pkgutil.resolve_name("hpex_hidet.tuning._spool:report")(_spool, *call))
