"""The checklist. A step is a list of tasks that share one process, unless one of them fails."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch

from hpex_hidet._bench import machine
from hpex_hidet._bench.models import WORKLOADS
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._cli import info
from hpex_hidet._runtime.isolation import Finding, Outcome, Task
from tools.gpu_report import (
    compiled,
    first_use,
    fp8_layers,
    gaudi_mode,
    hidet_backend,
    hopper,
    instructions,
    launches,
    ops,
    programs,
    safety,
    sanitizer,
    sharing,
    shim,
    tiles,
    timings,
    tuner,
    users_kernels,
)
from tools.gpu_report.hopper import FAMILIES

MACHINE, LAUNCHES, INSTRUCTIONS = "Machine", "Launches", "Instructions"
DEFAULTS, OTHERS, INTEGRATION = "Default schedules", "Other schedules", "Graphs and torch.compile"
SHIM, GAUDI_MODE = "The hpu device", "Gaudi mode"
USERS_KERNELS, FP8_LAYERS, TUNER = "Users' kernels", "FP8 layers", "The tuner"
SANITIZER, HIDET = "compute-sanitizer", "Hidet's torch.compile (not required)"
HOPPER_DEFAULTS, HOPPER_OTHERS = "sm_90a, first schedules", "sm_90a, other schedules"
HOPPER_BENCHMARKS, HOPPER_SANITIZER = "sm_90a, benchmarks", "sm_90a, compute-sanitizer"
FIRST_USE, HOPPER_TRIALS = "First use", "sm_90a, trials at first use"
BACKEND, BACKEND_GAINS = "Our torch.compile backend", "Our torch.compile backend, by pattern"
COMPILE_AHEAD, BENCHMARKS = "Benchmarks compiled ahead", "Benchmarks"

_OTHERS_A_SAMPLE = 2  # all of them on every sample would not fit in the time
_USUAL_SCHEDULES = 3  # tried for a sample whose default crashed before it could say how many it has
_PROGRAM_SECONDS = 150

Outcomes = dict[str, dict[str, Outcome]]
"""By section and label."""
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class Step:
    section: str
    tasks: Sequence[Task]
    variables: Mapping[str, str] = field(default_factory=dict)
    is_tidy: bool = False
    """Whether it leaves its process as it found it, so that the next tidy step need not import torch again."""


def _describe(place: torch.device) -> Finding:
    return Finding("passed", data=machine.describe(place))


def _info(place: torch.device) -> Finding:
    return Finding("passed", data=info.text())


def _skip(label: str, reason: str) -> Task:
    return Task(label, partial(Finding, "skipped", reason), 60)


def _skipped(steps: Sequence[Step], reason: str) -> list[Step]:
    return [Step(steps[0].section, [_skip(task.label, reason) for step in steps for task in step.tasks])]


def _one_each(section: str, tasks: Iterable[Task], variables: Mapping[str, str] | None = None) -> list[Step]:
    return [Step(section, [task], variables or {}) for task in tasks]


def _in_turns(groups: Iterable[Sequence[_Item]]) -> list[_Item]:
    """The first of each group, then the second, so that a run which is short of time has seen some of each."""
    return [item for turn in itertools.zip_longest(*groups) for item in turn if item is not None]


def _tidy(section: str, tasks: Iterable[Task], variables: Mapping[str, str] | None = None) -> list[Step]:
    return [Step(section, [task], variables or {}, is_tidy=True) for task in tasks]


def _other_ranks(number: int, schedules: int) -> list[int]:
    """An op's samples take the schedules after the default in turn."""
    others = schedules - 1
    return [1 + (number * _OTHERS_A_SAMPLE + turn) % others for turn in range(min(_OTHERS_A_SAMPLE, others))]


class Checklist:
    """For a GPU, or with `place` the CPU for a rehearsal in the emulator, which takes one sample of each op.

    Later steps depend on what `outcomes` holds by the time that they are asked for.
    """

    def __init__(self, place: torch.device, outcomes: Outcomes, is_hopper: bool) -> None:
        self._place, self.is_rehearsal = place, place.type != "cuda"
        self._outcomes, self._is_hopper = outcomes, is_hopper
        self._repeats, most = (2, 1) if self.is_rehearsal else (100, None)
        self._samples = [
            [(f"{op}: {sample.label}", op, number) for number, sample in enumerate(cases.samples[:most])]
            for op, cases in ALL_CASES.items()
        ]

    def _task(self, label: str, work: Callable[..., Finding], *arguments: object, seconds: float = 45) -> Task:
        return Task(label, partial(work, *arguments, self._place), 4 * seconds if self.is_rehearsal else seconds)

    def _program(self, label: str, work: Callable[..., Finding], *arguments: object) -> Task:
        """For work that starts a program, and takes the time to allow it."""
        seconds = _PROGRAM_SECONDS * (4 if self.is_rehearsal else 1)
        return Task(label, partial(work, *arguments, seconds, self._place), seconds + programs.SPARE_SECONDS)

    def _gpu_only(self, steps: list[Step]) -> list[Step]:
        return _skipped(steps, "needs a GPU") if self.is_rehearsal else steps

    def _launches(self) -> list[Step]:
        anywhere = [
            self._task("pointers, null, int64 and float32", launches.plainly),
            self._task("from a new thread", launches.from_a_new_thread),
            self._task("first in a backward pass", launches.first_in_a_backward_pass),
        ]
        on_a_gpu = [
            self._task("sizes against cuFuncGetParamInfo", launches.parameter_table),
            self._task("on a side stream", launches.on_a_side_stream),
            self._task("first loaded in a global capture", launches.first_loaded_in_a_capture, "global"),
            self._task("first loaded in a relaxed capture", launches.first_loaded_in_a_capture, "relaxed"),
            self._task("on a second GPU", launches.on_a_second_gpu),
            self._task("timed on a second GPU", launches.timed_on_a_second_gpu),
        ]
        return [*_one_each(LAUNCHES, anywhere), *self._gpu_only(_one_each(LAUNCHES, on_a_gpu))]

    def shim(self) -> list[Step]:
        """A capture is cold only as the first thing in its process."""
        tasks = [
            self._task("a cold HPUGraph of a training step", shim.cold_training_step, seconds=90),
            self._task("ModuleCacher, with two forwards before a backward", shim.cached_module),
            self._task("graphs outlive each other's destruction", sharing.outlive_each_other),
            self._task("graphs of many shapes share their memory", sharing.share_memory),
            self._task("streams and events", shim.streams_and_events),
            self._task("memory statistics", shim.memory_statistics),
        ]
        on_the_card = self._task('"hpu" and hpu_backend reach our kernels', gaudi_mode.reaches_the_card, seconds=90)
        scripts = [self._program(f"{script} trains", gaudi_mode.trains, script) for script in gaudi_mode.SCRIPTS]
        return [Step(SHIM, tasks), *_one_each(GAUDI_MODE, [on_the_card, *scripts])]

    def decode_step(self) -> list[Step]:
        """A timing, so it is run alone."""
        return [Step(SHIM, [self._task("a wrapped decode step", shim.decode_step, seconds=60)])]

    def _schedule(self, label: str, op: str, number: int, rank: int) -> Task:
        return self._task(label, ops.check_schedule, op, number, rank, self._repeats)

    def machine(self) -> list[Step]:
        return [Step(MACHINE, [self._task("info", _info), self._task("versions", _describe)])]

    def basics(self) -> list[Step]:
        backend = "aot_eager" if self.is_rehearsal else "inductor"
        probes = [self._task(name, instructions.compare, name) for name in instructions.PROBES]
        capturable = [op for op, cases in ALL_CASES.items() if not cases.reads_back]
        replays = [self._task(f"{op} replays in a graph", ops.replays_in_a_graph, op) for op in capturable]
        replays.append(self._task("dropout and its backward pass replay in a graph", ops.dropout_replays_in_a_graph))
        trees = [
            self._task(f"{op} with reduce-overhead", sharing.survives_reduce_overhead, op, seconds=120)
            for op in sharing.OPS_FOR_INDUCTOR
        ]
        return [
            *self._launches(),
            Step(INTEGRATION, [self._task(f"fullgraph with {backend}", ops.compiles_whole, backend, seconds=90)]),
            *_tidy(INSTRUCTIONS, probes),
            *self._gpu_only(_tidy(INTEGRATION, replays)),
            *self._gpu_only(_one_each(INTEGRATION, trees)),
        ]

    def users_kernels(self) -> list[Step]:
        tasks = [self._task(name, users_kernels.check, name, seconds=90) for name in users_kernels.KERNELS]
        tasks += [self._task(f"tiles: {name}", tiles.check, name, seconds=90) for name in tiles.SHAPES]
        mistakes = [
            self._task("a bad index in a CUDA graph is reported later", safety.reports_later, seconds=90),
            self._task("check finds races on the GPU", safety.finds_races, seconds=90),
        ]
        return [Step(USERS_KERNELS, tasks), *self._gpu_only(_one_each(USERS_KERNELS, mistakes))]

    def backend(self) -> list[Step]:
        tasks = [
            self._task(f"{name} trains as in eager mode", compiled.agrees, name, seconds=150) for name in WORKLOADS
        ]
        return self._gpu_only(_one_each(BACKEND, tasks))

    def backend_gains(self) -> list[Step]:
        tasks = [self._task(f"the gain from {trial}", compiled.gain, trial, seconds=150) for trial in compiled.TRIALS]
        return self._gpu_only([Step(BACKEND_GAINS, tasks)])

    def fp8_layers(self) -> list[Step]:
        tasks = [
            self._task(f"{name} follows its scales", fp8_layers.follows_its_scales, name, seconds=120)
            for name in ("Linear", "FusedAttention")
        ]
        tasks.append(self._task("a step replays in an HPUGraph", fp8_layers.replays_in_a_graph, seconds=120))
        return _one_each(FP8_LAYERS, tasks)

    def first_use(self) -> list[Step]:
        ops = list(ALL_CASES)[: 1 if self.is_rehearsal else None]
        checks = [self._task(f"{op} is checked", first_use.is_quicker_than_compiling, op, seconds=90) for op in ops]
        on_a_gpu = [
            self._task("a check inside a capture", first_use.leaves_a_capture_alone),
            self._task("a patched model's races", first_use.races_a_patched_model, seconds=150),
        ]
        return [*self._gpu_only(_one_each(FIRST_USE, on_a_gpu)), *_one_each(FIRST_USE, checks)]

    def default_schedules(self) -> list[Step]:
        by_op = ([self._schedule(*sample, rank=0) for sample in samples] for samples in self._samples)
        return _in_turns(_tidy(DEFAULTS, tasks) for tasks in by_op)

    def other_schedules(self) -> list[Step]:
        sizes = {label: outcome.data for label, outcome in self._outcomes.get(DEFAULTS, {}).items()}

        def tasks(label: str, op: str, number: int) -> list[Task]:
            ranks = _other_ranks(number, sizes.get(label) or _USUAL_SCHEDULES)
            return [self._schedule(f"{label}, schedule {rank}", op, number, rank) for rank in ranks]

        by_op = ([task for sample in samples for task in tasks(*sample)] for samples in self._samples)
        return _in_turns(_tidy(OTHERS, tasks) for tasks in by_op)

    def _each_benchmark(self, name: str, work: Callable[..., Finding]) -> list[Task]:
        return [
            self._task(f"{benchmark.group}: {benchmark.sample.label}", work, name, number, seconds=60)
            for number, benchmark in enumerate(timings.benchmarks(name, self._place))
        ]

    def compile_ahead(self) -> list[Step]:
        if self.is_rehearsal:
            return []
        return _in_turns(_tidy(COMPILE_AHEAD, self._each_benchmark(op, timings.compile_ahead)) for op in ALL_CASES)

    def benchmarks(self) -> list[Step]:
        names = ["host", *ALL_CASES]
        if self.is_rehearsal:
            return [Step(BENCHMARKS, [self._task(name, timings.rehearse, name) for name in names])]
        cases = _in_turns(self._each_benchmark(name, timings.time_case) for name in names)
        return [Step(BENCHMARKS, cases), Step(BENCHMARKS, [self._task("model", timings.time_models, seconds=400)])]

    def tuner(self) -> list[Step]:
        names = list(tuner.CALLS)[: 1 if self.is_rehearsal else None]
        return _one_each(TUNER, [self._task(n, tuner.tunes, n, seconds=2 * tuner.BUDGET_SECONDS) for n in names])

    def _sanitized(self, section: str, subjects: Iterable[str], variables: Mapping[str, str]) -> list[Step]:
        pairs = [("memcheck", sanitizer.PLANTED), *itertools.product(sanitizer.TOOLS, subjects)]
        tasks = [self._program(f"{tool}: {subject}", sanitizer.watches, tool, subject) for tool, subject in pairs]
        steps = _one_each(section, tasks, variables)
        if self.is_rehearsal or sanitizer.executable():
            return self._gpu_only(steps)
        return _skipped(steps, "compute-sanitizer is not installed")

    def sanitizer(self) -> list[Step]:
        return self._sanitized(SANITIZER, ALL_CASES, {})

    def hidet_backend(self) -> list[Step]:
        tasks = [self._task(name, hidet_backend.compiles, name, "hidet", seconds=400) for name in hidet_backend.MODELS]
        return self._gpu_only(_one_each(HIDET, tasks))

    def _hopper_only(self, steps: list[Step]) -> list[Step]:
        return steps if self._is_hopper else _skipped(steps, "needs an H100 or H200")

    def _hopper_samples(self, family: str) -> list[tuple[int, str]]:
        samples = hopper.samples(family)[: 1 if self.is_rehearsal else None]
        return [(number, f"{family}: {sample.label}") for number, sample in enumerate(samples)]

    def _hopper_check(self, label: str, family: str, number: int, turn: int) -> Task:
        return self._task(label, hopper.check_schedule, family, number, turn, self._repeats, seconds=60)

    def hopper_defaults(self) -> list[Step]:
        tasks = _in_turns(
            [self._hopper_check(label, family, number, 0) for number, label in self._hopper_samples(family)]
            for family in FAMILIES
        )
        return self._hopper_only(_tidy(HOPPER_DEFAULTS, tasks, hopper.VARIABLES))

    def hopper_trials(self) -> list[Step]:
        families = list(FAMILIES)[: 1 if self.is_rehearsal else None]
        tasks = [self._task(family, first_use.tries_hopper_in_a_child, family, seconds=120) for family in families]
        hang = self._task("a child that hangs", first_use.outlives_a_hanging_child)
        steps = _one_each(HOPPER_TRIALS, tasks, hopper.VARIABLES)
        return self._hopper_only(steps + self._gpu_only(_one_each(HOPPER_TRIALS, [hang], hopper.VARIABLES)))

    def hopper_others(self) -> list[Step]:
        """Every other schedule of each sample whose first has passed. If that one hangs, so may they all."""
        firsts = self._outcomes.get(HOPPER_DEFAULTS, {})

        def step(family: str, number: int, label: str) -> Step:
            count = firsts[label].data if label in firsts and firsts[label].status == "passed" else 0
            tasks = [self._hopper_check(f"{label}, schedule {turn}", family, number, turn) for turn in range(1, count)]
            return Step(HOPPER_OTHERS, tasks, hopper.VARIABLES, is_tidy=True)

        return _in_turns([step(family, *sample) for sample in self._hopper_samples(family)] for family in FAMILIES)

    def _has_hung(self, section: str, family: str) -> bool:
        outcomes = self._outcomes.get(section, {}).values()
        return any(o.label.startswith(f"{family}: ") and o.status in ("hung", "crashed") for o in outcomes)

    def _each_hopper_benchmark(self, work: Callable[..., Finding], seconds: float) -> list[Task]:
        """What has hung before is left out, as each hang would cost the other families a timeout."""

        def tasks(family: str) -> list[Task]:
            labels = [f"{hopper.group_of(b)}: {b.sample.label}" for b in FAMILIES[family].benchmarks(self._place)]
            if self._has_hung(HOPPER_DEFAULTS, family):
                return [_skip(label, "its checks hung or crashed") for label in labels]
            tries_all = not self._has_hung(HOPPER_OTHERS, family)
            return [self._task(label, work, family, n, tries_all, seconds=seconds) for n, label in enumerate(labels)]

        return _in_turns(map(tasks, FAMILIES))

    def hopper_compile_ahead(self) -> list[Step]:
        if self.is_rehearsal or not self._is_hopper:
            return []
        return _tidy(COMPILE_AHEAD, self._each_hopper_benchmark(hopper.compile_ahead, 120), hopper.VARIABLES)

    def hopper_benchmarks(self) -> list[Step]:
        if self.is_rehearsal:
            tasks = [self._task(family, hopper.rehearse, family) for family in FAMILIES]
        else:
            tasks = self._each_hopper_benchmark(hopper.time_case, 90)
        return self._hopper_only([Step(HOPPER_BENCHMARKS, tasks, hopper.VARIABLES)])

    def hopper_sanitizer(self) -> list[Step]:
        return self._hopper_only(self._sanitized(HOPPER_SANITIZER, FAMILIES, hopper.VARIABLES))
