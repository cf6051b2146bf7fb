"""Our own kernels as subjects. A schedule is checked through its op, and then only its launches are timed."""

import functools
import importlib
import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import _hpex_kernels
from _hpex_kernels.kernel import Kernel, Target, ceil_div
from hpex_hidet._bench import clocks
from hpex_hidet._ops.trial import Poisoned, trial_of
from hpex_hidet._reference import comparison
from hpex_hidet._runtime import compiler, plans
from hpex_hidet._runtime.device import Device, Launch
from hpex_hidet._runtime.events import Build
from hpex_hidet.tuning._calls import Call
from hpex_hidet.tuning._replays import OpReplay, replay_type


def _kernels() -> Iterator[Kernel[Any, Any]]:
    for family in pkgutil.iter_modules(_hpex_kernels.__path__):
        if family.ispkg and family.name not in ("lib", "probes"):
            schedule = importlib.import_module(f"_hpex_kernels.{family.name}.schedule")
            yield from (value for value in vars(schedule).values() if isinstance(value, Kernel))


KERNELS = {kernel.name: kernel for kernel in _kernels()}

# Between two schedules, as a share of the largest value. This catches what goes wrong only at full size.
_AGREEMENT = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_MOST_COPIES = 16


def _agree(ours: Tensor, default: Tensor) -> bool:
    if comparison.compare_exactly("result", ours, default).passed:
        return True
    if ours.dtype not in _AGREEMENT:
        return False
    largest = default.nan_to_num(0, 0, 0).abs().max().item()
    return torch.allclose(ours, default, rtol=0, atol=_AGREEMENT[ours.dtype] * largest, equal_nan=True)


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
        return replay_type(self.call).label(self.call)

    @property
    def work(self) -> float:
        return replay_type(self.call).work(self.call)

    def build(self, number: int) -> Build:
        kernel: Any = KERNELS[self.kernel_name]
        return Build(kernel, self.problem, kernel.space(self.problem, self.target)[number], self.target)

    def compile(self, number: int) -> None:
        compiler.compiled(self.build(number))

    def workbench(self) -> "_Workbench":
        return _Workbench(self)


class _Workbench:
    def __init__(self, subject: BuiltinSubject) -> None:
        call, replay, copies = subject.call, replay_type(subject.call), 1
        place = torch.device("cuda" if subject.target.kind == "cuda" else "cpu")
        if place.type == "cuda":  # each copy must have left the cache before it is used again
            cache_bytes = torch.cuda.get_device_properties(place).L2_cache_size
            copies = min(ceil_div(3 * cache_bytes, max(replay.nbytes(call), 1)), _MOST_COPIES)
        self._subject, self._place = subject, place
        self._defaults_results: list[Tensor] = []
        self._copies = [replay(call, place) for _ in range(copies)]

    @contextmanager
    def _forced(self, number: int) -> Iterator[list[clocks.Call]]:
        """Gives the launches that are made of the schedule's program meanwhile. Other kernels keep their defaults."""
        wanted, launches = self._subject.build(number), list[clocks.Call]()

        def choose(kernel: Any, space: Sequence[Any]) -> Any:
            return wanted.schedule if kernel is wanted.kernel and wanted.schedule in space else space[0]

        def load(build: Build, device: Device) -> Launch:
            launch = plans.load(build, device)

            def note_and_launch(*arguments: Any) -> None:
                launches.append(functools.partial(launch, *arguments))
                launch(*arguments)

            return note_and_launch if build == wanted else launch

        with plans.override(chooser=choose, loader=load):
            yield launches

    def _results(self, replay: OpReplay, number: int) -> list[Tensor]:
        with self._forced(number), Poisoned():
            return replay.results()

    def _small_complaint(self, number: int) -> str:
        device: Any = plans.device_for(self._place)
        devices = [device] if device.target.is_cpu else [device.narrowed(), device]

        def default(kernel: Kernel[Any, Any], problem: Any) -> Any:
            return kernel.space(problem, device.target)[0]

        trial = trial_of(self._subject.build(number), *self._copies[0].as_checkable(), devices, default)
        return trial.complaint(trial.results([plans.load(build, trial.device) for build in trial.builds], self._place))

    def check(self, number: int) -> str | None:
        if complaint := self._small_complaint(number):
            return complaint
        if number and isinstance(replay := self._copies[0], OpReplay):
            self._defaults_results = self._defaults_results or [result.clone() for result in self._results(replay, 0)]
            for position, pair in enumerate(zip(self._results(replay, number), self._defaults_results, strict=True)):
                if not _agree(*pair):
                    return f"result {position} differs from the default schedule's at full size"
        return None

    def calls_in_torch(self) -> list[clocks.Call]:
        return [replay.in_torch() for replay in self._copies]

    def calls(self, number: int) -> list[clocks.Call]:
        calls: list[clocks.Call] = []
        for replay in self._copies:
            with self._forced(number) as launches:
                replay.start()
            if not launches:
                raise RuntimeError("made again, the call launched another program")
            calls.append(launches[0] if len(launches) == 1 else functools.partial(_launch_all, launches))
        return calls
