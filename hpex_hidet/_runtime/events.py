"""What the runtime tells its listeners, so that it need not import them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from _hpex_kernels.kernel import Kernel, Target


@dataclass(frozen=True)
class Build:
    """One program: all that is fixed when it is compiled."""

    kernel: Kernel[Any, Any]
    problem: Any
    schedule: Any
    target: Target


@dataclass(frozen=True)
class Compiled:
    build: Build
    seconds: float


@dataclass(frozen=True)
class Launched:
    build: Build


@dataclass(frozen=True)
class FellBack:
    op: str
    reason: str


Event = Compiled | Launched | FellBack

listeners: list[Callable[[Event], None]] = []


def publish(event: Event) -> None:
    for listener in tuple(listeners):
        listener(event)


@contextmanager
def subscribe(listener: Callable[[Event], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)
