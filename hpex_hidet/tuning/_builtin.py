"""Our own kernels as subjects. A schedule is checked through its op, and then only its launches are timed."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

import _hpex_kernels
from _hpex_kernels.kernel import LARGER_THAN_CACHE, Kernel, Target, ceil_div
from hpex_hidet._bench import clocks
from hpex_hidet._ops._core import catalog, comparison
from hpex_hidet._ops._core.replay import Replay
from hpex_hidet._ops._core.trial import Poisoned, trial_of
from hpex_hidet._runtime import compiler, plans
from hpex_hidet._runtime.device import Device, Runner
from hpex_hidet._runtime.events import Build
from hpex_hidet._runtime.recording import OpCall


def _kernels() -> Iterator[Kernel[Any, Any]]:
    for family in pkgutil.iter_modules(_hpex_kernels.__path__):
        if family.ispkg and family.name not in ("lib", "probes"):
            schedule = importlib.import_module(f"_hpex_kernels.{family.name}.schedule")
            yield from (value for value in vars(schedule).values() if isinstance(value, Kernel))


KERNELS = {kernel.name: kernel for kernel in _kernels()}
_PAST_CPU_CACHES, _MOST_CPU_COPIES = 96 << 20, 128


class Call(NamedTuple):
    """A call of one of our ops, as plain data."""

    op: str
    arguments: tuple[Any, ...]
    deterministic: bool

    @classmethod
    def of(cls, call: OpCall) -> "Call":
        op = catalog.definitions[call.op]
        return cls(call.op, op.replay.describe(op, call.arguments), torch.are_deterministic_algorithms_enabled())

    @property
    def replay(self) -> Replay:
        op = catalog.definition_of(self.op)
        return op.replay(op, self.arguments)


def _launch_all(launches: Sequence[clocks.Call]) -> None:
    for launch in launches:
        launch()


@dataclass(frozen=True)
class BuiltinSubject:
    call: Call
    kernel_name: str
    problem: Any
    target: Target

    @property
    def label(self) -> str:
        return self.call.replay.label

    @property
    def work(self) -> float:
        return self.call.replay.work

    @property
    def parts(self) -> int:
        return self.call.replay.parts

    @property
    def _space(self) -> Sequence[Any]:
        return KERNELS[self.kernel_name].space(self.problem, self.target)

    @property
    def unfair(self) -> list[int]:
        """Storing a small output past the cache is fast, but whatever reads it then has to go to memory."""
        if self.call.replay.nbytes >= LARGER_THAN_CACHE:
            return []
        return [number for number, one in enumerate(self._space) if number and getattr(one, "streams_from", None) == 0]

    def build(self, number: int) -> Build:
        return Build(KERNELS[self.kernel_name], self.problem, self._space[number], self.target)

    def compile(self, number: int) -> None:
        compiler.compiled(self.build(number))

    def workbench(self) -> "_Workbench":
        return _Workbench(self)


def _count_of_copies(problem: Any, nbytes: int, place: torch.device) -> int:
    """In decoding, a model's other layers push each weight out of every cache before it is read again."""
    if place.type == "cpu" and getattr(problem, "few_rows", False):
        return min(ceil_div(_PAST_CPU_CACHES, max(nbytes, 1)), _MOST_CPU_COPIES)
    return clocks.copies_past_l2(nbytes, place)


class _Workbench:
    def __init__(self, subject: BuiltinSubject) -> None:
        replay, place = subject.call.replay, torch.device("cuda" if subject.target.kind == "cuda" else "cpu")
        self._subject, self._place = subject, place
        self._defaults_results: list[Tensor] = []
        self._copies = [replay.scratch(place) for _ in range(_count_of_copies(subject.problem, replay.nbytes, place))]

    @contextmanager
    def _forced(self, number: int) -> Iterator[list[clocks.Call]]:
        """Gives the launches that are made of the schedule's program meanwhile. Other kernels keep their defaults."""
        wanted, launches = self._subject.build(number), list[clocks.Call]()

        def choose(kernel: Any, space: Sequence[Any]) -> Any:
            return wanted.schedule if kernel is wanted.kernel and wanted.schedule in space else space[0]

        def load(build: Build, device: Device) -> Runner:
            launch = plans.load(build, device)

            def note_and_launch(*arguments: Any) -> None:
                launches.append(functools.partial(launch, *arguments))
                launch(*arguments)

            return note_and_launch if build == wanted else launch

        with plans.override(chooser=choose, loader=load):
            yield launches

    def _results(self, number: int) -> list[Tensor]:
        with self._forced(number), Poisoned():
            return self._copies[0].results()

    def _small_complaint(self, number: int) -> str:
        device: Any = plans.device_for(self._place)
        devices = [device] if device.target.is_cpu else [device.narrowed(), device]

        def default(kernel: Kernel[Any, Any], problem: Any) -> Any:
            return kernel.space(problem, device.target)[0]

        trial = trial_of(self._subject.build(number), self._copies[0].op, self._copies[0].call, devices, default)
        return trial.complaint(trial.results([plans.load(build, trial.device) for build in trial.builds], self._place))

    def check(self, number: int) -> str | None:
        if complaint := self._small_complaint(number):
            return complaint
        if number:  # this catches what goes wrong only at full size
            self._defaults_results = self._defaults_results or [result.clone() for result in self._results(0)]
            for position, pair in enumerate(zip(self._results(number), self._defaults_results, strict=True)):
                if not comparison.agree(*pair, comparison.SCHEDULE_TOLERANCE.get(pair[0].dtype, 0.0)):
                    return f"result {position} differs from the default schedule's at full size"
        return None

    def calls_in_torch(self) -> list[clocks.Call]:
        return [replay.in_torch() for replay in self._copies]

    def calls(self, number: int) -> list[clocks.Call]:
        calls: list[clocks.Call] = []
        with self._forced(number) as launches:
            for replay in self._copies:
                launches.clear()
                replay.start()
                if not launches:
                    raise RuntimeError("made again, the call launched another program")
                calls.append(launches[0] if len(launches) == 1 else functools.partial(_launch_all, [*launches]))
        return calls
