"""Finds the fastest schedule with little timing, and says whether it truly beats the default, which is number 0."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from hpex_hidet._runtime.results import Fields

Samples = Mapping[int, list[float]]
"""For each schedule, the seconds that a call took in each round."""

LEAST_TURNS = 28
"""What it takes to try one challenger."""
_SCOUTED_TOGETHER, _SCOUTING_SECONDS = 4, 0.06
_PATIENCE = 16  # schedules in a row that do not take the lead
_HEAT_ROUNDS, _HEAT_SECONDS = 3, 0.4
_MOST_CONTENDERS, _FAR_BEHIND = 6, 1.3
_LOOKS, _LOOK_ROUNDS, _LOOK_SECONDS = 4, 8, 0.4
_DOUBT = 0.005  # the chance, at each look, that the true ratio lies beyond a bound
_LEAST_GAIN, _LEAST_SURE_GAIN = 1.02, 1.01  # a time varies by about this much from one process to the next


class Track(Protocol):
    """Where one case's schedules run."""

    space: Sequence[Fields]
    turn_seconds: float

    def admit(self, numbers: Sequence[int]) -> list[int]:
        """Those that compile and are right. No others may be measured."""

    def measure(self, numbers: Sequence[int], rounds: int, seconds: float) -> Samples:
        """Times schedules in turns, for at least so many rounds and seconds. It leaves out a challenger that breaks."""

    def seconds_left(self) -> float:
        """Of the case's share of the budget."""


class Verdict(NamedTuple):
    number: int
    seconds: float
    default_seconds: float


Search = Callable[[Track, Sequence[Fields]], Verdict]
"""It also gets hints: the schedules that have won the same kernel's other cases."""


class _Standings:
    """Each challenger's times as a share of the default's in the same round, since the machine's pace drifts."""

    def __init__(self, track: Track) -> None:
        self._track, self._times = track, defaultdict[int, list[float]](list)

    def hold_heat(self, numbers: Sequence[int], seconds: float) -> None:
        heat = self._track.measure([0, *numbers], _HEAT_ROUNDS, seconds)
        for number in numbers:
            if number in heat:
                self._times[number] += [own / default for own, default in zip(heat[number], heat[0], strict=True)]
            else:
                self.remove(number)

    def remove(self, number: int) -> None:
        self._times.pop(number, None)

    def pace(self, number: int) -> float:
        return statistics.median(self._times[number]) if number else 1.0

    def ranking(self) -> list[int]:
        return sorted(self._times, key=self.pace)


def _distance(first: Fields, second: Fields) -> int:
    return sum(value != second.get(name) for name, value in first.items())


def _scout(track: Track, hints: Sequence[Fields], standings: _Standings) -> None:
    """Climbs through the space for half of the time: first the hints, then what differs least from the leader."""
    space, untried, leader, since_leader = track.space, [*range(1, len(track.space))], 0, 0
    seconds, least = track.seconds_left(), LEAST_TURNS * track.turn_seconds
    for_the_races = max(seconds / 2, least) if math.isfinite(seconds) else 0
    together = int(min(_SCOUTED_TOGETHER, max(seconds / least, 1)))
    while untried and since_leader < _PATIENCE and (track.seconds_left() > for_the_races or not standings.ranking()):
        untried.sort(key=lambda number: (space[number] not in hints, _distance(space[number], space[leader]), number))
        entrants, untried = track.admit(untried[:together]), untried[together:]
        if entrants:
            # The leader runs again, in case it was only lucky.
            standings.hold_heat([leader, *entrants] if leader else entrants, _SCOUTING_SECONDS)
        previous, leader = leader, min([0, *standings.ranking()], key=standings.pace)
        since_leader = since_leader + len(entrants) if leader == previous else 0


def _best_challenger(track: Track, standings: _Standings) -> int | None:
    """Successive halving. The fewer the contenders, the more rounds each gets."""
    contenders = standings.ranking()[:_MOST_CONTENDERS]
    while contenders:
        contenders = [n for n in contenders if standings.pace(n) <= _FAR_BEHIND * standings.pace(contenders[0])]
        if len(contenders) == 1 or track.seconds_left() < (LEAST_TURNS + len(contenders)) * track.turn_seconds:
            return contenders[0]
        standings.hold_heat(contenders, min(_HEAT_SECONDS, track.seconds_left() / 6))
        ranking = standings.ranking()
        contenders = [n for n in ranking if n in contenders][: (len(contenders) + 1) // 2] or ranking[:1]
    return None


def median_bounds(values: Sequence[float], doubt: float = _DOUBT) -> tuple[float, float]:
    """From the sign test, which assumes nothing of the noise's shape."""
    count, chance = len(values), 0.0
    for outside in range(count):
        if (chance := chance + math.comb(count, outside) / 2**count) > doubt:
            break
    ordered = [-math.inf, *sorted(values), math.inf]
    return ordered[outside], ordered[-1 - outside]


def _final(challenger: int, track: Track) -> Verdict | None:
    """Only fresh rounds count: the luck that helped a challenger through the heats must not win it the final."""
    defaults: list[float] = []
    gains: list[float] = []
    for _ in range(_LOOKS):
        look = track.measure([0, challenger], _LOOK_ROUNDS, min(_LOOK_SECONDS, track.seconds_left() / 2))
        if challenger not in look:
            return None
        defaults += look[0]
        gains += [default / own for default, own in zip(look[0], look[challenger], strict=True)]
        default, gain, (least, most) = statistics.median(defaults), statistics.median(gains), median_bounds(gains)
        if gain > _LEAST_GAIN and least > _LEAST_SURE_GAIN:
            return Verdict(challenger, default / gain, default)
        if gain < 1 or most < _LEAST_GAIN or track.seconds_left() < _LOOK_ROUNDS * track.turn_seconds:
            break
    return Verdict(0, default, default)


def search(track: Track, hints: Sequence[Fields]) -> Verdict:
    _scout(track, hints, standings := _Standings(track))
    while (best := _best_challenger(track, standings)) is not None:
        if verdict := _final(best, track):
            return verdict
        standings.remove(best)
    default = statistics.median(track.measure([0], _LOOK_ROUNDS, 0.0)[0])
    return Verdict(0, default, default)
