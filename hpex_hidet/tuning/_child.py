"""The tasks of the child process, which alone runs candidates. It holds one subject at a time."""

import functools
import pickle
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from hpex_hidet._bench import clocks
from hpex_hidet._runtime.isolation import Finding
from hpex_hidet.tuning._subject import Workbench

_TURN_SECONDS = 0.003
_MOST_CPU_CALLS, _MOST_GPU_CALLS = 1000, 64  # in a turn; a GPU's launch queue must hold them all
_MOST_ROUNDS = 200
_GLANCE_SECONDS, _GLANCE_TURNS = 0.03, 10


class Cost(NamedTuple):
    """The default schedule's seconds, roughly."""

    call: float
    turn: float
    """A short call is repeated in each turn of a race."""


class _Track:
    def __init__(self, workbench: Workbench, is_gpu: bool) -> None:
        self.workbench, self.calls = workbench, functools.cache(workbench.calls)
        self._clock = clocks.kernel_time if is_gpu else clocks.host_time
        self._most_calls = _MOST_GPU_CALLS if is_gpu else _MOST_CPU_CALLS
        self._order = random.Random(0)

    def _glance(self, calls: Sequence[clocks.Call]) -> float:
        """The least time of a few turns, or of only one if that is long."""
        turns = [self._clock(calls)]
        while len(turns) < _GLANCE_TURNS and sum(turns) < _GLANCE_SECONDS:
            turns.append(self._clock(calls))
        return min(turns)

    @functools.cached_property
    def _pass_seconds(self) -> float:
        return self._glance(self.calls(0))

    @property
    def _passes(self) -> int:
        """The same for every schedule: on a busy machine a shorter turn is interrupted less, and would win."""
        return max(min(int(_TURN_SECONDS / self._pass_seconds), self._most_calls // len(self.calls(0))), 1)

    def race(self, numbers: Sequence[int], rounds: int, seconds: float) -> dict[int, list[float]]:
        turns = {number: list(self.calls(number)) * self._passes for number in numbers}
        samples: dict[int, list[float]] = {number: [] for number in numbers}
        deadline = time.monotonic() + seconds
        for done in range(max(rounds, _MOST_ROUNDS)):
            if done >= rounds and time.monotonic() > deadline:
                break
            for number in self._order.sample(numbers, len(numbers)):
                samples[number].append(self._clock(turns[number]) / len(turns[number]))
        return samples

    def cost(self) -> Cost:
        return Cost(self._pass_seconds / len(self.calls(0)), self._pass_seconds * self._passes)

    def torch_seconds(self) -> float | None:
        if not (calls := self.workbench.calls_in_torch()):
            return None
        if self._pass_seconds < 2 * _GLANCE_SECONDS:
            self._clock(calls[:1])  # which may load a library, or take new memory
        return self._glance(calls) / len(calls)


_tracks: list[_Track] = []


def open_subject(file: Path, processors: int, gpu: int | None) -> Finding:
    _tracks.clear()  # first, so that two subjects' tensors never take memory together
    if gpu is None:
        torch.set_num_threads(processors)
    else:
        torch.cuda.set_device(gpu)
        torch.cuda.empty_cache()
    _tracks.append(_Track(pickle.loads(file.read_bytes()).workbench(), gpu is not None))
    return Finding("passed")


def check(number: int) -> Finding:
    if complaint := _tracks[0].workbench.check(number):
        return Finding("failed", complaint, data="wrong")
    _tracks[0].calls(number)
    return Finding("passed")


def cost() -> Finding:
    return Finding("passed", data=_tracks[0].cost())


def time_torch() -> Finding:
    return Finding("passed", data=_tracks[0].torch_seconds())


def race(numbers: Sequence[int], rounds: int, seconds: float) -> Finding:
    return Finding("passed", data=_tracks[0].race(numbers, rounds, seconds))
