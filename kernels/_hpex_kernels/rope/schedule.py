from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Dtype, Kernel, Target, access_lanes

Pairing = Literal["halves", "neighbours", "cached"]
"""Which channels turn together: `i` with `i + rotary / 2`, or `2i` with `2i + 1`. With `cached` they are neighbours
too, and one table holds each pair's cosine and sine side by side."""


class Problem(NamedTuple):
    input: Dtype
    cos: Dtype
    sin: Dtype
    output: Dtype
    width: int
    rotary: int
    """The channels from here to `width` are copied."""
    pairing: Pairing
    indexed: bool
    """Whether position ids pick the rows of the tables."""
    backward: bool
    aligned: bool

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.input, self.cos, self.sin, self.output) if self.aligned else 1


class CudaSchedule(NamedTuple):
    threads: int
    tasks: int
    """How many pairs of chunks each thread turns."""


class CpuSchedule(NamedTuple):
    run: int
    """Rows of the innermost axis that are taken together, so that their table rows stay cached across heads."""
    rows_ahead: int = 0
    """How far down the run the input is prefetched, or 0 for not at all."""
    streams_from: int | None = None
    """The size in bytes from which the output is stored past the cache, or None for never."""


def _space(problem: Problem, target: Target) -> list[CudaSchedule | CpuSchedule]:
    if target.is_cpu:
        return [
            CpuSchedule(64),
            CpuSchedule(64, rows_ahead=4, streams_from=0),
            CpuSchedule(64, rows_ahead=8),
            CpuSchedule(256),
            CpuSchedule(256, rows_ahead=4, streams_from=0),
            CpuSchedule(256, rows_ahead=8),
            CpuSchedule(64, rows_ahead=4),
            CpuSchedule(64, streams_from=0),
        ]
    shapes = (256, 1), (128, 2), (128, 1), (256, 2), (512, 1), (128, 4), (256, 4), (64, 1)
    return [CudaSchedule(threads, tasks) for threads, tasks in shapes]


ROTATE = Kernel("rope", _space, "rope.cpu.rotation:rotate", "rope.cuda.rotation:rotate")


class TablesProblem(NamedTuple):
    grad: Dtype
    input: Dtype
    rotary: int
    pairing: Pairing
    indexed: bool
    aligned: bool

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.grad, self.input) if self.aligned else 1


class CudaSums(NamedTuple):
    threads: int
    ways: int
    """How many threads share the uses of a token."""


class CpuSums(NamedTuple):
    run: int
    """How many uses are summed in registers before they are added to the row."""


def _tables_space(problem: TablesProblem, target: Target) -> list[CudaSums | CpuSums]:
    if target.is_cpu:
        return [CpuSums(run) for run in (8, 4, 16, 32, 12, 6)]
    return [CudaSums(threads, ways) for threads in (128, 256) for ways in (4, 8, 2, 16)]


TABLES = Kernel("rope_tables", _tables_space, "rope.cpu.tables:differentiate", "rope.cuda.tables:differentiate")
