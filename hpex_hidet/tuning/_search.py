"""Finds the fastest schedule with little timing, and says whether it truly beats the default, which is number 0."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

Samples = Mapping[int, list[float]]
"""For each schedule, the seconds that a call took in each round."""
Measure = Callable[[Sequence[int], int, float], Samples]
"""Times schedules in turns, for at least so many rounds and seconds. It leaves out a challenger that breaks."""

_HEAT_ROUNDS, _HEAT_SECONDS = 2, 0.4
_FAR_BEHIND = 1.3
_LOOKS, _LOOK_ROUNDS, _LOOK_SECONDS = 4, 8, 0.4
_DOUBT = 0.005  # the chance, at each look, that the true ratio lies beyond a bound
_LEAST_GAIN, _LEAST_SURE_GAIN = 1.02, 1.01  # a time varies by about this much from one process to the next


class Verdict(NamedTuple):
    number: int
    seconds: float
    default_seconds: float


Search = Callable[[Sequence[int], Measure], Verdict]


def _pace(seconds: Sequence[float]) -> float:
    """The mean of the faster half, since other work on the machine only ever slows a call."""
    return statistics.fmean(sorted(seconds)[: (len(seconds) + 1) // 2])


def _best_challenger(challengers: Sequence[int], measure: Measure) -> int | None:
    """Successive halving. Every heat lasts as long, so the closer the contenders, the more rounds each gets."""
    seconds: dict[int, list[float]] = defaultdict(list)
    while len(challengers) > 1:
        heat = measure([0, *challengers], _HEAT_ROUNDS, _HEAT_SECONDS)
        for number, values in heat.items():
            seconds[number] += values
        paces = {number: _pace(seconds[number]) for number in heat if number}
        leaders = sorted(paces, key=paces.__getitem__)[: (len(paces) + 1) // 2]
        challengers = [number for number in leaders if paces[number] <= _FAR_BEHIND * paces[leaders[0]]]
    return challengers[0] if challengers else None


def median_bounds(values: Sequence[float]) -> tuple[float, float]:
    """From the sign test, which assumes nothing of the noise's shape."""
    count, chance = len(values), 0.0
    for outside in range(count):
        if (chance := chance + math.comb(count, outside) / 2**count) > _DOUBT:
            break
    ordered = [-math.inf, *sorted(values), math.inf]
    return ordered[outside], ordered[-1 - outside]


def _final(challenger: int, measure: Measure) -> Verdict | None:
    """Only fresh rounds count: the luck that helped a challenger through the heats must not win it the final."""
    defaults: list[float] = []
    gains: list[float] = []
    for _ in range(_LOOKS):
        look = measure([0, challenger], _LOOK_ROUNDS, _LOOK_SECONDS)
        if challenger not in look:
            return None
        defaults += look[0]
        gains += [default / own for default, own in zip(look[0], look[challenger], strict=True)]
        default, gain, (least, most) = statistics.median(defaults), statistics.median(gains), median_bounds(gains)
        if gain > _LEAST_GAIN and least > _LEAST_SURE_GAIN:
            return Verdict(challenger, default / gain, default)
        if gain < 1 or most < _LEAST_GAIN:
            break
    return Verdict(0, default, default)


def search(challengers: Sequence[int], measure: Measure) -> Verdict:
    while (best := _best_challenger(challengers, measure)) is not None:
        if verdict := _final(best, measure):
            return verdict
        challengers = [number for number in challengers if number != best]
    default = statistics.median(measure([0], _LOOK_ROUNDS, 0.0)[0])
    return Verdict(0, default, default)
