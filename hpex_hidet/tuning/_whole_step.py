"""Whether the picks, which have each won a race of their own, make the whole step faster."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from hpex_hidet._bench import clocks
from hpex_hidet._bench.report import time_text
from hpex_hidet._runtime import plans, tuned
from hpex_hidet._runtime.results import Key
from hpex_hidet.tuning._search import median_bounds

LEAST_PAIRS, _MOST_PAIRS = 4, 40
_DOUBT = 0.025  # on each side
_TURN_SECONDS = 0.25
_SETTLING_TURNS, _SETTLING_SECONDS = 8, 1.0

Pair = tuple[float, float]
"""The step's seconds without the picks, and with them."""


@dataclass(frozen=True)
class StepGain:
    """The step with this run's picks against the step without, from pairs of turns."""

    speedup: float
    least: float
    most: float
    confidence: float
    """That the true speedup lies between those two."""
    pairs: int
    default_seconds: float
    is_replay: bool
    """Whether only its kernels ran, on scratch tensors."""

    @classmethod
    def of(cls, pairs: Sequence[Pair], is_replay: bool) -> "StepGain":
        ratios, count = sorted(before / after for before, after in pairs), len(pairs)
        least, most = median_bounds(ratios, max(_DOUBT, 0.5**count))  # a few pairs can give only their whole range
        confidence = 1 - 2 * sum(math.comb(count, below) for below in range(ratios.index(least) + 1)) / 2**count
        default_seconds = statistics.median(before for before, _ in pairs)
        return cls(statistics.median(ratios), least, most, confidence, count, default_seconds, is_replay)

    @property
    def is_faster(self) -> bool:
        """Beyond the noise, or half of the picks that gain nothing would be kept."""
        return self.least > 1

    def __str__(self) -> str:
        what = "Replayed on scratch tensors, the step's kernels take" if self.is_replay else "The whole step takes"
        text = (
            f"{what} {time_text(self.default_seconds)} without the picks. With them the speedup is {self.speedup:.3f}x "
            f"({self.least:.3f}x to {self.most:.3f}x, at {self.confidence:.0%} confidence from {self.pairs} pairs)."
        )
        if self.is_faster:
            return text
        verdict = "within this machine's noise" if self.speedup > 1 else "no faster"
        return f"{text} That is {verdict}, so the picks are not kept. Only retuning tries them again."


@contextmanager
def _without(keys: Collection[Key]) -> Iterator[None]:
    tuned.set_aside.update(keys)
    plans.forget()
    try:
        yield
    finally:
        tuned.set_aside.difference_update(keys)
        plans.forget()


class RealStep:
    """A function that its owner allows to be called again and again."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function, self.seconds = function, math.inf
        self.seconds = self._turn(())

    def time_again(self) -> None:
        """The first calls are often slow, as the allocator is still taking memory from the system."""
        end = time.monotonic() + _SETTLING_SECONDS
        for _ in range(_SETTLING_TURNS):
            self.seconds = min(self.seconds, self._turn(()))
            if time.monotonic() > end:
                break

    @property
    def _calls(self) -> int:
        """In a turn. With several, the clock leaves out one more, which plans afresh."""
        return max(int(_TURN_SECONDS / 4 / self.seconds), 2) if self.seconds < _TURN_SECONDS else 1

    @property
    def pair_seconds(self) -> float:
        return 2 * self.seconds * (self._calls + (self._calls > 1))

    def _turn(self, set_aside: Collection[Key]) -> float:
        with _without(set_aside):
            return clocks.wall_time([self._function] * self._calls) / self._calls

    def gain(self, picks: Collection[Key], seconds: float, tell: Callable[[str], None]) -> StepGain:
        """Each side goes first in every other pair, so that a steady drift favours neither."""
        pairs, last_start = list[Pair](), time.monotonic() + seconds - self.pair_seconds
        self._function()  # it loads the picks, and one slow turn among a few would drop them
        while len(pairs) < LEAST_PAIRS or (len(pairs) < _MOST_PAIRS and time.monotonic() < last_start):
            tell(f"pair {len(pairs) + 1}")
            order = -1 if len(pairs) % 2 else 1
            before, after = [self._turn(set_aside) for set_aside in (picks, ())[::order]][::order]
            pairs.append((before, after))
        return StepGain.of(pairs, is_replay=False)
