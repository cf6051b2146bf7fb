from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from _hpex_kernels.kernel import LARGER_THAN_CACHE, Dtype, Kernel, Target, access_lanes
from _hpex_kernels.row_schedule import CpuRows, CudaRows, RowSchedule, cpu_row_space

Passes = Literal["forward", "backward", "in_place"]
"""`in_place` does both, and leaves the gradient where the logits were."""

NONE, MEAN, SUM = range(3)
"""The reductions."""

STATISTICS = 5
LOSS, SHARE, TOP, EXPONENTIALS, MASS = range(STATISTICS)
"""The planes of `statistics`, each with a float for each row, which is 0 if the row is ignored: its loss, its share of
a mean's divisor, its largest logit, the sum of exp(logit - top), and the sum of its target's masses."""

_BLOCK_THREADS = 128


class Problem(NamedTuple):
    passes: Passes
    input: Dtype
    loss: Dtype
    probabilities: Dtype | None
    """Their dtype, or None for labels."""
    smooths_labels: bool
    capped: bool
    capacity: int
    """The bucket of the row width, from `capacity_for`. The width itself is a run-time argument."""
    aligned: bool

    @property
    def measures(self) -> bool:
        return self.passes != "backward"

    @property
    def differentiates(self) -> bool:
        return self.passes != "forward"

    @property
    def is_spread(self) -> bool:
        """Whether every class has some of the target's mass."""
        return self.smooths_labels or self.probabilities is not None


def capacity_for(width: int, target: Target) -> int:
    """A program takes any width, so the buckets only choose how many threads share a row."""
    return 0 if target.is_cpu else next((capacity for capacity in (64, 2048) if width <= capacity), 65536)


def _space(problem: Problem, target: Target) -> Sequence[RowSchedule]:
    if target.is_cpu:
        may_stream = problem.passes == "backward"
        space = cpu_row_space(CpuRows(ways=2, streams_from=LARGER_THAN_CACHE if may_stream else None))
        return [rows for rows in space if not rows.prefetches_output and (may_stream or rows.streams_from is None)]
    lanes = access_lanes(problem.input, problem.probabilities) if problem.aligned else 1
    counts = {64: (8, 4, 16), 2048: (32, 64, 128)}.get(problem.capacity, (512, 256, 128))
    unrolls = (8, 4) if lanes == 1 else (2, 1) if problem.is_spread else (4, 2)
    return [CudaRows(n, max(_BLOCK_THREADS // n, 1), False, lanes, unroll) for unroll in unrolls for n in counts]


FORWARD = Kernel("cross_entropy", _space, "cross_entropy.cpu.rows:build", "cross_entropy.cuda.rows:build")
BACKWARD = replace(FORWARD, name="cross_entropy_backward")
IN_PLACE = replace(FORWARD, name="cross_entropy_in_place")
KERNELS = {"forward": FORWARD, "backward": BACKWARD, "in_place": IN_PLACE}


class Scaling(NamedTuple):
    """`out = sums * (grad / divisor)`, where the sums are float32."""

    output: Dtype
    in_place: bool
    """If so, the sums are in `out`."""
    aligned: bool


class Tiles(NamedTuple):
    size: int
    """The elements of a task on the CPU, and the threads of a block on CUDA."""


def _scaling_space(problem: Scaling, target: Target) -> Sequence[Tiles]:
    return [Tiles(size) for size in ((16384, 4096, 65536) if target.is_cpu else (256, 128, 512))]


RESCALE = Kernel("rescale", _scaling_space, "cross_entropy.cpu.rescale:build", "cross_entropy.cuda.rescale:build")
