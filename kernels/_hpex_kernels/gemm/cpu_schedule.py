from typing import NamedTuple

from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Target


class CpuSchedule(NamedTuple):
    depth: int


def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    return [CpuSchedule(256)]


def workers_and_scratch(
    problem: Problem, schedule: CpuSchedule, target: Target, sizes: tuple[int, int, int, int], threads: int
) -> tuple[int, int]:
    """How many of the threads should share a product of (batches, rows, columns, depth), and their bytes of scratch."""
    return 1, 0
