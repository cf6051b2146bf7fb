"""What the tuner needs of the thing that it tunes, be it one of our kernels or a user's.

Schedules are known by their numbers in the kernel's space, where 0 is the default.
"""

from collections.abc import Sequence
from typing import Protocol

from hpex_hidet._bench.clocks import Call


class Workbench(Protocol):
    """A subject's scratch tensors. It lives in the child process, where torch's threads and current GPU are set."""

    def check(self, number: int) -> str | None:
        """Runs a schedule, on outputs filled with NaN. Says what is wrong with the results, if anything is."""

    def calls(self, number: int) -> Sequence[Call]:
        """What is timed: a launch on each of one or more copies of the tensors. Enough outgrow the cache."""

    def calls_in_torch(self) -> Sequence[Call]:
        """The whole op as PyTorch would run it in our place, if that is known."""


class Subject(Protocol):
    """One call of a kernel. It is pickled, before and after `compile`, to processes without the user's code."""

    @property
    def label(self) -> str:
        """The call's shapes and dtypes, such as `[512, 576] float32`."""

    @property
    def work(self) -> float:
        """Roughly the bytes that one call moves. It orders the cases until they have been timed."""

    @property
    def parts(self) -> int:
        """A call that is too large is timed on one of so many equal parts."""

    @property
    def unfair(self) -> Sequence[int]:
        """The schedules that are not tried, as they would win their race at the next kernel's cost."""

    def compile(self, number: int) -> None:
        """Called from several threads at once. It leaves the program in the cache, or in the subject itself."""

    def workbench(self) -> Workbench: ...
