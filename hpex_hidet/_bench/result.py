"""What a benchmark finds, as plain data."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Timing:
    """Quantiles of the seconds that one call takes."""

    p25: float
    median: float
    p75: float
    rounds: int

    @classmethod
    def of(cls, seconds: Sequence[float]) -> Self:
        p25, median, p75 = statistics.quantiles(seconds, method="inclusive")
        return cls(p25, median, p75, len(seconds))

    @property
    def spread(self) -> float:
        """Half the interquartile range, as a share of the median."""
        return (self.p75 - self.p25) / 2 / self.median


@dataclass(frozen=True)
class Limit:
    """The pace that the hardware allowed in the same rounds."""

    name: str
    unit: str
    rate: float
    """Units a second."""
    work: int
    """The case's own size, in those units."""


@dataclass(frozen=True)
class Result:
    group: str
    label: str
    ours: Timing | None = None
    peers: dict[str, Timing] = field(default_factory=dict)
    limit: Limit | None = None
    left_out: dict[str, str] = field(default_factory=dict)
    """Peers that raised or gave a wrong result, with the reason."""
    failure: str | None = None
    """Why ours was not timed."""

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours: above 1 we win."""
        return min(peer.median for peer in self.peers.values()) / self.ours.median if self.ours and self.peers else None

    @property
    def share_of_limit(self) -> float | None:
        return self.limit.work / self.limit.rate / self.ours.median if self.ours and self.limit else None
