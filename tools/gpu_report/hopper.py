"""Checks and times the schedules for sm_90a, in a process that has `HPEX_HIDET_ARCH=sm_90a`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from _hpex_kernels.kernel import Kernel
from hpex_hidet._bench import case, clocks
from hpex_hidet._bench.race import Rules
from hpex_hidet._bench.result import Result
from hpex_hidet._cases.case import Benchmark, Inputs, Sample
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli.check import check_sample
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.events import is_hoppers
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report import ops

FAMILIES = {cases.hopper.title: cases.hopper for cases in ALL_CASES.values() if cases.hopper}
VARIABLES = {"HPEX_HIDET_ARCH": "sm_90a"}
TIMING = Rules(clocks.kernel_time, seconds=0.3, most_calls=16)
_PORTABLE = "mma.sync"


class Chooser:
    """Gives `kernel` its schedule for sm_90a number `turn`, and the others theirs number `elsewhere`.

    None stands for the default without sm_90a. `own` is what `kernel` had to choose from.
    """

    def __init__(self, kernel: str, turn: int | None, elsewhere: int | None = None) -> None:
        self._kernel, self._turn, self._elsewhere = kernel, turn, elsewhere
        self.own: list[Any] = []

    def __call__(self, kernel: Kernel[Any, Any], space: Sequence[Any]) -> Any:
        own, turn = list(filter(is_hoppers, space)), self._elsewhere
        if own and kernel.name == self._kernel:
            self.own, turn = own, self._turn
        return own[turn] if own and turn is not None else next(each for each in space if not is_hoppers(each))

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            with plans.override(chooser=self):
                return function(*arguments)

        return call


def samples(family: str) -> list[Sample]:
    return [*FAMILIES[family].small, *FAMILIES[family].large]


def _straying_repeats(sample: Sample, repeats: int, place: torch.device) -> int:
    """A missing fence shows as results that change. Atomics add in any order, so a gradient may round either way."""
    arguments = sample.arguments(Inputs(place))
    first = ops.results(sample, arguments)
    roundings = [torch.finfo(x.dtype).eps * x.abs().max() if i else 0 for i, x in enumerate(first)]

    def strays() -> bool:
        results = zip(ops.results(sample, arguments), first, roundings, strict=True)
        return not all(((new - old).abs() <= rounding).all() for new, old, rounding in results)

    return sum(strays() for _ in range(repeats - 1))


def check_schedule(family: str, number: int, turn: int, repeats: int, place: torch.device) -> Finding:
    """Only one kernel has its schedule for sm_90a, so a fault is its own. The data is how many it has."""
    sample, chooser = samples(family)[number], Chooser(FAMILIES[family].kernel, turn)
    with plans.override(chooser=chooser):
        finding = check_sample(sample, place)
        if not chooser.own:
            return Finding("failed", "no schedule for sm_90a serves it")
        if finding.status == "passed" and (strays := _straying_repeats(sample, repeats, place)):
            finding = Finding("failed", f"{strays} of {repeats} runs strayed from the first")
    return Finding(finding.status, f"{finding.detail}; {chooser.own[turn]}", len(chooser.own))


def group_of(benchmark: Benchmark) -> str:
    return f"{benchmark.group}, sm_90a"


def _tables(result: Result, rivals: Sequence[str]) -> list[Result]:
    """Our other schedules get a table of their own, so that each ratio means one thing."""
    ours = {name: timing for name, timing in result.peers.items() if name in rivals}
    theirs = {name: timing for name, timing in result.peers.items() if name not in rivals}
    among_ours = Result(f"{result.group}, against our other schedules", result.label, result.ours, ours)
    return [replace(result, peers=theirs), among_ours]


def race_schedules(kernel: str, benchmark: Benchmark, tries_all: bool, rules: Rules, place: torch.device) -> Finding:
    """The first schedule for sm_90a, beside the peers, the default without it, and perhaps the others for it."""
    function, first = benchmark.sample.function, Chooser(kernel, 0, elsewhere=0)
    rivals = {_PORTABLE: Chooser(kernel, None).around(function)}

    def peers(device: torch.device) -> dict[str, Callable[..., Any]]:
        """Asked for after ours has run, so its schedules are known."""
        turns = range(1, len(first.own) if tries_all else 1)
        rivals.update({f"schedule {turn}": Chooser(kernel, turn, elsewhere=0).around(function) for turn in turns})
        return {**benchmark.peers(device), **rivals}

    sample = replace(benchmark.sample, function=first.around(function))
    result = case.run(replace(benchmark, group=group_of(benchmark), sample=sample, peers=peers), place, rules)
    if result.failure:
        return Finding("failed", result.failure, [result])
    if not first.own:
        return Finding("skipped", "no schedule for sm_90a serves it")
    wrong = [f"{name}: {reason}" for name, reason in result.left_out.items() if name in rivals]
    names = [f"schedule {turn} is {schedule}" for turn, schedule in enumerate(first.own)]
    return Finding("failed" if wrong else "passed", "; ".join(wrong + names), _tables(result, list(rivals)))


def time_case(family: str, number: int, tries_all: bool, place: torch.device) -> Finding:
    return race_schedules(FAMILIES[family].kernel, FAMILIES[family].benchmarks(place)[number], tries_all, TIMING, place)


def compile_ahead(family: str, number: int, tries_all: bool, place: torch.device) -> Finding:
    kernel, benchmark = FAMILIES[family].kernel, FAMILIES[family].benchmarks(place)[number]
    finding = race_schedules(kernel, benchmark, tries_all, Rules(lambda calls: 1.0, seconds=0), place)
    return Finding(finding.status, finding.detail)


def rehearse(family: str, place: torch.device) -> Finding:
    """The same steps on a tiny sample, whose times mean nothing."""
    sample = FAMILIES[family].small[0]
    if sample.gradients:  # a schedule is forced only while its function runs
        ours, plain = map(attention_training.with_backward, (sample.function, sample.reference))
        sample = replace(sample, function=ours, reference=plain, gradients=())
    tiny = Benchmark(f"{family} (rehearsal, no measurement)", sample, lambda _: {"reference": sample.reference}, 4096)
    return race_schedules(FAMILIES[family].kernel, tiny, True, Rules(clocks.wall_time, seconds=0), place)
