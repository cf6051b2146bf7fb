"""Times contenders in turns, so that a change in the machine's pace falls on all of them."""

import itertools
import random
import statistics
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from hpex_hidet._bench.clocks import Call, Clock
from hpex_hidet._bench.result import Timing

_MIN_ROUNDS, _MAX_ROUNDS = 3, 200
_TURN_SECONDS = 0.005
_FAR_BEHIND = 2.0


@dataclass(frozen=True)
class Rules:
    clock: Clock
    seconds: float
    """No round starts after this long, once the least number have run."""
    most_calls: int = 200
    """In one turn. A GPU's launch queue must hold them all."""


def _turn(calls: Sequence[Call], rules: Rules) -> list[Call]:
    """Whole passes over the calls, enough to dwarf the clock's own cost."""
    passes = min(int(_TURN_SECONDS / rules.clock(calls)), rules.most_calls // len(calls))
    return list(calls) * max(passes, 1)


def _far_behind(seconds: Mapping[str, list[float]], peers: Collection[str]) -> set[str]:
    """The peers that cannot turn out to be the fastest, and so need no more rounds."""
    best = min((statistics.median(seconds[peer]) for peer in peers), default=0.0)
    return {peer for peer in peers if min(seconds[peer]) > _FAR_BEHIND * best}


def race(contenders: Mapping[str, Sequence[Call]], rules: Rules, peers: Collection[str] = ()) -> dict[str, Timing]:
    """A contender is the same call on each of one or more copies of its inputs."""
    turns = {name: _turn(calls, rules) for name, calls in contenders.items()}
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    order, deadline = random.Random(0), time.monotonic() + rules.seconds
    for rounds in itertools.count(1):
        for name in order.sample(list(turns), len(turns)):
            seconds[name].append(rules.clock(turns[name]) / len(turns[name]))
        if rounds == _MIN_ROUNDS:
            for name in _far_behind(seconds, peers):
                del turns[name]
        if rounds == _MAX_ROUNDS or (rounds >= _MIN_ROUNDS and time.monotonic() > deadline):
            break
    return {name: Timing.of(values) for name, values in seconds.items()}
