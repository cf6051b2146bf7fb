"""What a call runs: each program's schedule, source, resources and machine code."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, overload

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import compiler, events, occupancy, plans
from hpex_hidet._runtime.device import Runner
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet._runtime.program import Program, Stage
from hpex_hidet.tuning import _machine_code
from hpex_hidet.tuning._forcing import checked_arch
from hpex_hidet.tuning._tables import Table, fields_text

_COMMONEST_OPCODES = 5


@dataclass(frozen=True)
class StageInfo:
    """One kernel of a CUDA program. Its two properties need nvdisasm, and raise an error that says how to get it."""

    name: str
    threads: int
    registers: int
    shared_bytes: int
    spilled_bytes: int
    resident_blocks: int
    """How many fit on a multiprocessor at once."""
    _cubin: bytes = field(repr=False)

    @property
    def sass(self) -> str:
        return _machine_code.disassemble(self._cubin)[self.name]

    @functools.cached_property
    def main_loop(self) -> _machine_code.InstructionCounts:
        return _machine_code.count(_machine_code.parse(self.sass))


@dataclass(frozen=True)
class KernelInfo:
    """One program. Only CUDA's has stages, and the four counts, which are the largest over them."""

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
    stages: Sequence[StageInfo] = field(default=(), repr=False)


class _Resources(Table):
    def __init__(self, stages: Sequence[StageInfo]) -> None:
        self._stages = stages

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        counts = *occupancy.Resources._fields, "resident_blocks"
        rows = [[stage.name, *(f"{getattr(stage, count):,}" for count in counts)] for stage in self._stages]
        return ["Stage", *(count.replace("_", " ").capitalize() for count in counts)], rows


class _MainLoops(Table):
    def __init__(self, stages: Sequence[StageInfo]) -> None:
        self._stages = stages

    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        try:
            rows = [[stage.name, *self._cells(stage.main_loop)] for stage in self._stages]
        except _machine_code.DisassemblyError as error:
            return ["No instruction counts"], [[str(error)]]
        return ["Stage", "Counted", "Instructions", "Products", "Commonest"], rows

    @staticmethod
    def _cells(counts: _machine_code.InstructionCounts) -> list[str]:
        commonest = [f"{count} {opcode}" for opcode, count in counts.opcodes.items()][:_COMMONEST_OPCODES]
        counted = "main loop" if counts.is_loop else "whole stage"
        return [counted, f"{counts.instructions:,}", f"{counts.products:,}", ", ".join(commonest)]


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
        rows = [[info.name, info.target, str(info.launches), fields_text(info.schedule)] for info in self]
        return ["Kernel", "Target", "Launches", "Schedule"], rows

    def _tables_of_stages(self) -> list[Table]:
        stages = [stage for info in self for stage in info.stages]
        return [_Resources(stages), _MainLoops(stages)] if stages else []

    def __repr__(self) -> str:
        return "\n\n".join([super().__repr__(), *map(repr, self._tables_of_stages())])

    def _repr_html_(self) -> str:
        return "\n".join([super()._repr_html_(), *(table._repr_html_() for table in self._tables_of_stages())])


@functools.cache  # loaded programs are kept by device
class _AbsentGpu:
    """Has CUDA programs compiled for CPU tensors, and launches nothing."""

    def __init__(self, arch: str) -> None:
        self.target = Target("cuda", arch, SHARED_BYTES[arch])
        self.name = f"no GPU ({arch})"

    def processors(self) -> int:
        return 132  # an H100's; it sets the size of a grid, and no program depends on it

    def load(self, program: Program) -> Runner:
        return lambda tensors, scalars: None


def _describe_stage(program: Program, stage: Stage, target: Target) -> StageInfo:
    resources = occupancy.resources(program, stage)
    return StageInfo(stage.name, *resources, resources.resident_blocks(target), program.binary)


def _describe(build: events.Build, launches: int) -> KernelInfo:
    program, space = compiler.compiled(build), list(build.kernel.space(build.problem, build.target))
    info = KernelInfo(build.kernel.name, str(build.target), launches, build.schedule, space, program.source)
    if build.target.kind != "cuda":
        return info
    stages = [_describe_stage(program, stage, build.target) for stage in program.stages]
    largest = {count: max(getattr(stage, count) for stage in stages) for count in occupancy.Resources._fields}
    return replace(info, stages=stages, **largest)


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
