"""The parts that can be asked for, in the order in which they run, and how they share the time."""

import itertools
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from tools.gpu_report.steps import Checklist, Step


class Batch(NamedTuple):
    part: str
    weight: int
    steps: Callable[[Checklist], list[Step]]


class Phase(NamedTuple):
    batches: Sequence[Batch]
    is_timed: bool = False
    """Whether its steps need the machine to themselves."""


_PHASES = (
    Phase(
        [
            Batch("basics", 3, Checklist.basics),
            Batch("shim", 3, Checklist.shim),
            Batch("kernels", 1, Checklist.users_kernels),
            Batch("compile", 2, Checklist.backend),
            Batch("fp8", 1, Checklist.fp8_layers),
            Batch("first-use", 2, Checklist.first_use),
            Batch("ops", 10, Checklist.default_schedules),
        ]
    ),
    Phase([Batch("ops", 5, Checklist.other_schedules), Batch("bench", 4, Checklist.compile_ahead)]),
    Phase([Batch("shim", 1, Checklist.decode_step), Batch("bench", 14, Checklist.benchmarks)], is_timed=True),
    Phase([Batch("compile", 6, Checklist.backend_gains)], is_timed=True),
    Phase([Batch("tuner", 5, Checklist.tuner)], is_timed=True),
    Phase([Batch("sanitizer", 6, Checklist.sanitizer)]),
    Phase([Batch("hidet", 4, Checklist.hidet_backend)], is_timed=True),
    # These come last, as a wrong barrier hangs.
    Phase([Batch("sm_90a", 4, Checklist.hopper_defaults)]),
    Phase([Batch("sm_90a", 2, Checklist.hopper_trials)]),
    Phase([Batch("sm_90a", 5, Checklist.hopper_others)]),
    Phase([Batch("sm_90a-bench", 3, Checklist.hopper_compile_ahead)]),
    Phase([Batch("sm_90a-bench", 8, Checklist.hopper_benchmarks)], is_timed=True),
    Phase([Batch("sm_90a-sanitizer", 3, Checklist.hopper_sanitizer)]),
)
PARTS = tuple(dict.fromkeys(batch.part for phase in _PHASES for batch in phase.batches))


def timetable(parts: Collection[str]) -> list[tuple[Phase, float]]:
    """Each phase, with the share of the run by which it must end. So it inherits the time that the last one left."""
    chosen = [phase._replace(batches=[batch for batch in phase.batches if batch.part in parts]) for phase in _PHASES]
    ends = list(itertools.accumulate(sum(batch.weight for batch in phase.batches) for phase in chosen))
    return [(phase, end / ends[-1]) for phase, end in zip(chosen, ends, strict=True) if phase.batches]
