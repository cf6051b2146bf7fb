"""Our own kernels as subjects. A schedule is checked through its op, and then only its launches are timed."""

import functools
import importlib
import math
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

import _hpex_kernels
from _hpex_kernels.kernel import Kernel, Target, ceil_div
from hpex_hidet._bench import clocks
from hpex_hidet._reference import comparison
from hpex_hidet._runtime import compiler, plans
from hpex_hidet._runtime.device import Device, Launch
from hpex_hidet._runtime.events import Build
from hpex_hidet.tuning._calls import Call
from hpex_hidet.tuning._replays import Expected, replay_type


def _kernels() -> Iterator[Kernel[Any, Any]]:
    for family in pkgutil.iter_modules(_hpex_kernels.__path__):
        if family.ispkg and family.name not in ("lib", "probes"):
            schedule = importlib.import_module(f"_hpex_kernels.{family.name}.schedule")
            yield from (value for value in vars(schedule).values() if isinstance(value, Kernel))


KERNELS = {kernel.name: kernel for kernel in _kernels()}

# Between two schedules, as a share of the largest value. This catches what goes wrong only at full size.
_AGREEMENT = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_ALLOCATORS = torch.empty, torch.empty_like, torch.empty_strided, Tensor.new_empty, Tensor.new_empty_strided
_MOST_COPIES = 16


class _ScratchStartsAsNan(TorchFunctionMode):
    """Or a schedule could pass on what the last one left. Deterministic mode fills too, but picks other programs."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        return result.fill_(math.nan) if function in _ALLOCATORS and result.is_floating_point() else result


def _compare(name: str, ours: Tensor, expected: Expected) -> comparison.Comparison:
    plain, exact, slack = expected
    if ours.is_floating_point() and ours.itemsize == 1:  # FP8 is rounded at random, to either neighbour
        ours, plain, slack = ours.float(), plain.float(), torch.finfo(ours.dtype).eps
    return comparison.compare(name, ours, plain, exact, slack)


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
        self._subject = subject
        self._small = replay(call, place, is_small=True)
        self._expected = self._small.expected()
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

    def _results(self, results: Callable[[], list[Tensor]], number: int) -> list[Tensor]:
        with self._forced(number), _ScratchStartsAsNan():
            return results()

    @functools.cached_property
    def _defaults_results(self) -> list[Tensor]:
        return [result.clone() for result in self._results(self._copies[0].results, 0)]

    def check(self, number: int) -> str | None:
        for position, pair in enumerate(zip(self._results(self._small.results, number), self._expected, strict=False)):
            if not (found := _compare(f"result {position}", *pair)).passed:
                return str(found)
        if number and not self._small.is_in_place:
            pairs = zip(self._defaults_results, self._results(self._copies[0].results, number), strict=True)
            for position, (default, ours) in enumerate(pairs):
                if not _agree(ours, default):
                    return f"result {position} differs from the default schedule's at full size"
        return None

    def calls(self, number: int) -> list[clocks.Call]:
        calls: list[clocks.Call] = []
        for replay in self._copies:
            with self._forced(number) as launches:
                replay.start()
            if not launches:
                raise RuntimeError("made again, the call launched another program")
            calls.append(launches[0] if len(launches) == 1 else functools.partial(_launch_all, launches))
        return calls
