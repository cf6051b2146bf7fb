"""What a call runs: each program's schedule, source and resources."""

import functools
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, overload

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import compiler, events, plans
from hpex_hidet._runtime.device import Launch
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet._runtime.program import Program
from hpex_hidet.tuning._forcing import checked_arch
from hpex_hidet.tuning._tables import Table, fields_text


@dataclass(frozen=True)
class KernelInfo:
    """One program. The last four fields are None unless it is CUDA's, and are the largest over its stages."""

    name: str
    target: str
    launches: int
    schedule: Any
    space: Sequence[Any] = field(repr=False)
    source: str = field(repr=False)
    threads: int | None = None
    registers: int | None = None
    shared_bytes: int | None = None
    spilled_bytes: int | None = None


class Inspection(Table, Sequence[KernelInfo]):
    """The programs that a call launched, in the order of their first launches."""

    def __init__(self, kernels: Sequence[KernelInfo]) -> None:
        self._kernels = kernels

    def __len__(self) -> int:
        return len(self._kernels)

    @overload
    def __getitem__(self, index: int) -> KernelInfo: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[KernelInfo]: ...
    def __getitem__(self, index: int | slice) -> Any:
        return self._kernels[index]

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        headers = ["Kernel", "Target", "Launches", "Schedule"]
        rows = [[info.name, info.target, str(info.launches), fields_text(info.schedule)] for info in self]
        if any(info.registers for info in self):
            headers += ["Threads", "Registers", "Shared bytes", "Spilled bytes"]
            for row, info in zip(rows, self, strict=True):
                counts = info.threads, info.registers, info.shared_bytes, info.spilled_bytes
                row += ["-" if count is None else f"{count:,}" for count in counts]
        return headers, rows


@functools.cache  # loaded programs are kept by device
class _AbsentGpu:
    """Has CUDA programs compiled for CPU tensors, and launches nothing."""

    def __init__(self, arch: str) -> None:
        self.target = Target("cuda", arch, SHARED_BYTES[arch])
        self.name = f"no GPU ({arch})"

    def processors(self) -> int:
        return 132  # an H100's; it sets the size of a grid, and no program depends on it

    def load(self, program: Program) -> Launch:
        return lambda tensors, scalars: None


def _resources(program: Program) -> dict[str, int]:
    """From the log of ptxas, which has a part for each stage."""
    parts = dict(re.findall(r"entry function '(\w+)'(.*?)(?=entry function|\Z)", program.log, re.DOTALL))

    def logged(stage: str, unit: str) -> int:
        found = re.search(rf"(\d+) {unit}", parts[stage])
        return int(found[1]) if found else 0

    return {
        "threads": max(stage.threads for stage in program.stages),
        "registers": max(logged(stage.name, "registers") for stage in program.stages),
        "shared_bytes": max(stage.shared_bytes + logged(stage.name, "bytes smem") for stage in program.stages),
        "spilled_bytes": max(logged(stage.name, "bytes spill stores") for stage in program.stages),
    }


def _describe(build: events.Build, launches: int) -> KernelInfo:
    program, space = compiler.compiled(build), list(build.kernel.space(build.problem, build.target))
    resources = _resources(program) if build.target.kind == "cuda" else {}
    name, target = build.kernel.name, str(build.target)
    return KernelInfo(name, target, launches, build.schedule, space, program.source, **resources)


def inspect(function: Callable[..., Any], /, *args: Any, arch: str | None = None, **kwargs: Any) -> Inspection:
    """Calls `function`, and describes the programs that it launches.

    With `arch`, such as "sm_90", CPU tensors get the CUDA programs for that GPU, which are compiled and not run. So the
    call's results are then undefined: keep it away from anything that it would update with them.
    """
    if not callable(function):
        raise TypeError(f"function must be callable, got {type(function).__name__}")
    launched = Counter[events.Build]()

    def count(event: events.Event) -> None:
        if isinstance(event, events.Launched):
            launched[event.build] += 1

    target = nullcontext() if arch is None else plans.override(host=_AbsentGpu(checked_arch("arch", arch)))
    with target, events.subscribe(count):
        function(*args, **kwargs)
    return Inspection([_describe(build, launches) for build, launches in launched.items()])
