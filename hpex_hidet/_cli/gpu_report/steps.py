"""The checklist. A step is a list of tasks that share one process, unless one of them fails."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from hpex_hidet._bench import machine
from hpex_hidet._bench.isolation import Finding, Outcome, Task
from hpex_hidet._cases import ALL_CASES
from hpex_hidet._cli import info
from hpex_hidet._cli.gpu_report import instructions, launches, ops, shim, timings

MACHINE, LAUNCHES, INSTRUCTIONS = "Machine", "Launches", "Instructions"
DEFAULTS, OTHERS, INTEGRATION = "Default schedules", "Other schedules", "Graphs and torch.compile"
SHIM = "The hpu device"
COMPILE_AHEAD, BENCHMARKS = "Benchmarks compiled ahead", "Benchmarks"

_TASKS_A_STEP = 5  # enough to repay starting a process, and few enough to keep every core busy
_OTHERS_A_SAMPLE = 2  # all of them on every sample would not fit in the time
_USUAL_SCHEDULES = 3  # tried for a sample whose default crashed before it could say how many it has


@dataclass(frozen=True)
class Step:
    section: str
    tasks: Sequence[Task]


def _describe(place: torch.device) -> Finding:
    return Finding("passed", data=machine.describe(place))


def _info(place: torch.device) -> Finding:
    return Finding("passed", data=info.text())


def _needs_a_gpu() -> Finding:
    return Finding("skipped", "needs a GPU")


def _in_steps(section: str, tasks: Sequence[Task]) -> list[Step]:
    return [Step(section, tasks[start : start + _TASKS_A_STEP]) for start in range(0, len(tasks), _TASKS_A_STEP)]


def _other_ranks(number: int, schedules: int) -> list[int]:
    """An op's samples take the schedules after the default in turn."""
    others = schedules - 1
    return [1 + (number * _OTHERS_A_SAMPLE + turn) % others for turn in range(min(_OTHERS_A_SAMPLE, others))]


class Checklist:
    """For a GPU, or with `place` the CPU for a rehearsal in the emulator, which takes one sample of each op."""

    def __init__(self, place: torch.device) -> None:
        self._place, self.is_rehearsal = place, place.type != "cuda"
        self._samples = [
            (f"{op}: {sample.label}", op, number)
            for op, cases in ALL_CASES.items()
            for number, sample in enumerate(cases.samples[: 1 if self.is_rehearsal else None])
        ]

    def _task(self, label: str, work: Callable[..., Finding], *arguments: object, seconds: float = 45) -> Task:
        return Task(label, partial(work, *arguments, self._place), 4 * seconds if self.is_rehearsal else seconds)

    def _gpu_only(self, section: str, groups: Iterable[Sequence[Task]]) -> list[Step]:
        if self.is_rehearsal:
            return [Step(section, [Task(task.label, _needs_a_gpu, 60) for tasks in groups for task in tasks])]
        return [Step(section, tasks) for tasks in groups]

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
        ]
        return [*(Step(LAUNCHES, [task]) for task in anywhere), *self._gpu_only(LAUNCHES, ([t] for t in on_a_gpu))]

    def _shim(self) -> list[Step]:
        """A capture is cold only as the first thing in its process."""
        tasks = [
            self._task("a cold HPUGraph of a training step", shim.cold_training_step, seconds=90),
            self._task("ModuleCacher, with two forwards before a backward", shim.cached_module),
            self._task("streams and events", shim.streams_and_events),
            self._task("memory statistics", shim.memory_statistics),
        ]
        return [Step(SHIM, tasks)]

    def decode_step(self) -> list[Step]:
        """A timing, so it is run alone."""
        return [Step(SHIM, [self._task("a wrapped decode step", shim.decode_step, seconds=60)])]

    def _schedule(self, label: str, op: str, number: int, rank: int) -> Task:
        return self._task(label, ops.check_schedule, op, number, rank, 2 if self.is_rehearsal else 100)

    def first_checks(self) -> list[Step]:
        backend = "aot_eager" if self.is_rehearsal else "inductor"
        probes = [self._task(name, instructions.compare, name) for name in instructions.PROBES]
        capturable = [op for op, cases in ALL_CASES.items() if not cases.reads_back]
        replays = [self._task(f"{op} replays in a graph", ops.replays_in_a_graph, op) for op in capturable]
        replays.append(self._task("dropout and its backward pass replay in a graph", ops.dropout_replays_in_a_graph))
        return [
            Step(MACHINE, [self._task("info", _info), self._task("versions", _describe)]),
            *self._launches(),
            Step(INTEGRATION, [self._task(f"fullgraph with {backend}", ops.compiles_whole, backend, seconds=90)]),
            *self._shim(),
            *_in_steps(INSTRUCTIONS, probes),
            *_in_steps(DEFAULTS, [self._schedule(*sample, rank=0) for sample in self._samples]),
            *self._gpu_only(INTEGRATION, [replays]),
        ]

    def other_schedules(self, defaults: Mapping[str, Outcome]) -> list[Step]:
        tasks = [
            self._schedule(f"{label}, schedule {rank}", op, number, rank)
            for label, op, number in self._samples
            for rank in _other_ranks(number, defaults[label].data or _USUAL_SCHEDULES)
        ]
        return _in_steps(OTHERS, tasks)

    def _each_benchmark(self, name: str, work: Callable[..., Finding]) -> list[Task]:
        return [
            self._task(f"{benchmark.group}: {benchmark.sample.label}", work, name, number, seconds=60)
            for number, benchmark in enumerate(timings.benchmarks(name, self._place))
        ]

    def compile_ahead(self) -> list[Step]:
        if self.is_rehearsal:
            return []
        return _in_steps(
            COMPILE_AHEAD, [t for op in ALL_CASES for t in self._each_benchmark(op, timings.compile_ahead)]
        )

    def benchmarks(self) -> list[Step]:
        """Those with no `torch.compile` among their peers are quick, and go first."""
        names = ["host", *sorted(ALL_CASES, key=lambda op: op != "attention")]
        if self.is_rehearsal:
            return [Step(BENCHMARKS, [self._task(name, timings.rehearse, name) for name in names])]
        cases = [task for name in names for task in self._each_benchmark(name, timings.time_case)]
        return [Step(BENCHMARKS, cases), Step(BENCHMARKS, [self._task("model", timings.time_models, seconds=120)])]
