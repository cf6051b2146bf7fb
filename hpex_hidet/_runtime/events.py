"""What the runtime tells its listeners, so that it need not import them."""

import functools
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from _hpex_kernels.kernel import Kernel, Target
from hpex_hidet._runtime import ledger, settings


@dataclass(frozen=True)
class Build:
    """One program: all that is fixed when it is compiled."""

    kernel: Kernel[Any, Any]
    problem: Any
    schedule: Any
    target: Target

    @property
    def description(self) -> str:
        return f"{self.problem} {self.schedule}"

    @functools.cached_property
    def recipe(self) -> str:
        """A short name that is the same in every process."""
        digest = zlib.crc32(f"{self.description} {self.target.kind} {self.target.arch}".encode())
        return f"{self.kernel.name}_{digest:08x}"

    @property
    def is_hoppers(self) -> bool:
        """Whether it uses TMA and `wgmma`."""
        return self.target.is_hopper and is_hoppers(self.schedule)


def is_hoppers(schedule: object) -> bool:
    return "Hopper" in repr(schedule)  # the name of its type, or of a field's


@dataclass(frozen=True)
class Compiled:
    build: Build
    seconds: float


@dataclass(frozen=True)
class Checked:
    """The program has passed its check at first use."""

    build: Build
    seconds: float


@dataclass(frozen=True)
class Refused:
    """A call wanted a program that has not."""

    build: Build
    complaint: str


@dataclass(frozen=True)
class Launched:
    build: Build


@dataclass(frozen=True)
class FellBack:
    op: str
    reason: str


Event = Compiled | Checked | Refused | Launched | FellBack

listeners: list[Callable[[Event], None]] = []
"""While there is one, every launch is published too, which a small op can feel."""


def publish(event: Event) -> None:
    if isinstance(event, Compiled):
        ledger.count_compilation(event.build.recipe, event.seconds)
    elif isinstance(event, FellBack):
        ledger.count_fallback(event.op)
    for listener in tuple(listeners):
        listener(event)


@contextmanager
def subscribe(listener: Callable[[Event], None]) -> Iterator[None]:
    listeners.append(listener)
    try:
        yield
    finally:
        listeners.remove(listener)


def _count_launch(event: Event) -> None:
    if isinstance(event, Launched):
        ledger.count_launch(event.build.recipe)


def count_launches_if_asked() -> bool:
    """Whether launches are being counted. They are from the first call that finds the variable set."""
    if _count_launch not in listeners and settings.gaudi_flag("PT_HPU_ENABLE_CACHE_METRICS"):
        listeners.append(_count_launch)
    return _count_launch in listeners


count_launches_if_asked()
