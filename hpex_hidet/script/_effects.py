"""What a launch does beside writing its tensors: it may print, and its result may depend on the workers' order."""

import struct
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from hidet.ir.dtypes import i64
from hidet.ir.expr import Var
from torch import Tensor

from hpex_hidet._ops._core import capture
from hpex_hidet.script._errors import Location

MOST_LINES = 1000
ROOM, PRINTED, USED, RECORDS = range(4)
"""A log's words: how many lines it takes, how many came, and the words that they fill. A record is a line's number and
then its values."""


class Line(NamedTuple):
    """One `print` of a kernel."""

    kinds: Sequence[type]
    text: Callable[[Iterator[Any]], str]
    """From its run-time values."""


class Unordered(NamedTuple):
    """An atomic whose result depends on the order of the workers, if the program's source has `trace`."""

    location: Location
    what: str
    trace: str = ""


def _from_word(kind: type, word: int) -> Any:
    return struct.unpack("f", struct.pack("I", word))[0] if kind is float else kind(word)


@dataclass
class Effects:
    log: Var = field(default_factory=lambda: Var("printed", ~i64))
    lines: list[Line] = field(default_factory=list)
    host_lines: list[Callable[[Sequence[Any]], str]] = field(default_factory=list)
    """Those outside every loop, each from the call's scalars."""
    unordered: list[Unordered] = field(default_factory=list)

    @property
    def parameters(self) -> list[Var]:
        """They follow the call's tensors."""
        return [self.log] if self.lines else []

    def silent_arguments(self, place: torch.device) -> list[Tensor]:
        return [torch.zeros(RECORDS, dtype=torch.int64, device=place) for _ in self.parameters]

    def found_in(self, source: str) -> "Effects | None":
        """None for most kernels, whose launches then spend no time here."""
        self.unordered = [atomic for atomic in self.unordered if atomic.trace in source]
        return self if self.lines or self.host_lines or self.unordered else None

    def _refuse_unordered(self) -> None:
        if self.unordered and torch.are_deterministic_algorithms_enabled():
            location, what, _ = self.unordered[0]
            message = f"{what} depends on the workers' order, which torch.use_deterministic_algorithms(True) forbids"
            if not torch.is_deterministic_algorithms_warn_only_enabled():
                raise location.error(message)
            warnings.warn_explicit(message, UserWarning, location.filename, location.lineno)

    def _print(self, log: list[int]) -> None:
        words = iter(log[RECORDS:])
        for _ in range(min(log[PRINTED], MOST_LINES)):
            line = self.lines[next(words)]
            print(line.text(iter([_from_word(kind, next(words)) for kind in line.kinds])), end="")
        if log[PRINTED] > MOST_LINES:
            print(f"... and {log[PRINTED] - MOST_LINES} more")

    @contextmanager
    def around_launch(self, place: torch.device, scalars: Sequence[Any]) -> Iterator[list[Tensor]]:
        """Gives the arguments for `parameters`. What was printed before a fault is shown too."""
        self._refuse_unordered()
        if self.lines or self.host_lines:
            capture.refuse("a kernel that prints", "the host writes its lines")
        for text in self.host_lines:
            print(text(scalars), end="")
        if not self.lines:
            yield []
            return
        longest = 1 + max(len(line.kinds) for line in self.lines)
        log = torch.zeros(RECORDS + MOST_LINES * longest, dtype=torch.int64, device=place)
        log[ROOM] = MOST_LINES
        try:
            yield [log]
        finally:
            self._print(log.tolist())
