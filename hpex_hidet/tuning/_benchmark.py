"""Timing a user's functions beside each other."""

import functools
import math
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from hpex_hidet._bench import clocks
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.report import time_text
from hpex_hidet._bench.result import Timing
from hpex_hidet._ops._core.comparison import PEER_TOLERANCE, agree
from hpex_hidet._runtime import events
from hpex_hidet.tuning import _plots
from hpex_hidet.tuning._tables import Table

Gpus = frozenset[torch.device]


class Benchmark(Table):
    """`seconds[case][contender]` is the median time of one call. A lone case is called ""."""

    def __init__(self, timings: Mapping[Hashable, Mapping[str, Timing]]) -> None:
        self._timings = timings
        self.seconds = {case: {name: timing.median for name, timing in row.items()} for case, row in timings.items()}

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        rows = []
        for case, row in self._timings.items():
            first = next(iter(row.values())).median
            for name, timing in row.items():
                time = f"{time_text(timing.median)} ±{timing.spread:.0%}"
                rows.append([str(case), name, time, f"{first / timing.median:.2f}x"])
        start = 1 if list(self._timings) == [""] else 0
        return ["Case", "Contender", "Time", "Speed-up"][start:], [row[start:] for row in rows]

    def plot(self, ax: Any = None) -> Any:
        """Lines if the cases are called by their sizes, and otherwise bars. Returns matplotlib's axes."""
        cases: list[Any] = list(self.seconds)
        series = {name: [row[name] for row in self.seconds.values()] for name in self.seconds[cases[0]]}
        are_sizes = len(cases) > 1 and all(isinstance(case, numbers.Real) and float(case) > 0 for case in cases)
        return (_plots.lines if are_sizes else _plots.bars)(cases, series, ax)


def _tensors(values: Any) -> list[Tensor]:
    return [leaf.detach() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _agree(result: Tensor, expected: Tensor) -> bool:
    return agree(result, expected, max(PEER_TOLERANCE.get(tensor.dtype, 0.0) for tensor in (result, expected)))


def _refuse_emulator(event: events.Event) -> None:
    if isinstance(event, events.Launched) and event.build.target.kind == "emulator":
        raise RuntimeError("benchmark cannot time the emulator, whose time says nothing of a GPU's")


def _gpus_of(tensors: Sequence[Tensor]) -> Gpus:
    return frozenset(tensor.device for tensor in tensors if tensor.is_cuda)


def _warm_up(calls: Mapping[str, clocks.Call], case: Hashable, check: bool) -> set[Gpus]:
    """Calls each once, which compiles it. Returns where each one's results lie."""
    first, *others = calls
    with events.subscribe(_refuse_emulator):
        expected = [tensor.clone() for tensor in _tensors(calls[first]())]
        places = {_gpus_of(expected)}
        for name in others:
            results = _tensors(calls[name]())
            if check and (len(results) != len(expected) or not all(map(_agree, results, expected))):
                place = "" if case == "" else f" in the case {case!r}"
                raise ArithmeticError(f"{name!r} and {first!r} give different results{place}; check=False allows that")
            places.add(_gpus_of(results))
    return places


def _rules(places: set[Gpus], seconds: float) -> Rules:
    """`places` are the GPUs that each contender uses. Events can time only work that is all on one."""
    if not (gpus := frozenset[torch.device]().union(*places)):
        return Rules(clocks.host_time, seconds)
    if len(places) == len(gpus) == 1:
        return Rules(functools.partial(clocks.kernel_time, gpu=next(iter(gpus))), seconds, most_calls=16)
    return Rules(functools.partial(clocks.wall_time, gpus=gpus), seconds)


def _check_arguments(contenders: Any, cases: Mapping[Any, Any], seconds: Any) -> None:
    if not (isinstance(contenders, Mapping) and contenders and all(map(callable, contenders.values()))):
        raise TypeError(f"contenders must be a dict from names to functions, got {contenders!r:.80}")
    if not cases or not all(isinstance(arguments, (tuple, list)) for arguments in cases.values()):
        kinds = ", ".join({type(arguments).__name__ for arguments in cases.values()}) or "an empty dict"
        raise TypeError(f"cases must be a tuple of arguments, or a dict from names to such tuples, got {kinds}")
    if not (isinstance(seconds, numbers.Real) and 0 <= float(seconds) < math.inf):
        raise ValueError(f"seconds must be a finite number, at least 0, got {seconds!r}")


def benchmark(
    contenders: Mapping[str, Callable[..., Any]],
    cases: Sequence[Any] | Mapping[Any, Sequence[Any]] = (),
    *,
    seconds: float = 1.0,
    check: bool = True,
) -> Benchmark:
    """Times the contenders in turns, for about `seconds` on each case, which is a tuple of arguments.

    The first contender is the baseline. With `check`, the others must return what it does, within rounding.
    """
    named = cases if isinstance(cases, Mapping) else {"": cases}
    _check_arguments(contenders, named, seconds)
    timings = {}
    for case, arguments in named.items():
        calls = {str(name): functools.partial(function, *arguments) for name, function in contenders.items()}
        given = _gpus_of(_tensors(arguments))
        rules = _rules({given | used for used in _warm_up(calls, case, check)}, seconds)
        timings[case] = race({name: [call] for name, call in calls.items()}, rules)
    return Benchmark(timings)
