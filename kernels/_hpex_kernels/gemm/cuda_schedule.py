from typing import NamedTuple

from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Target

LARGE_TILE = 128


class CudaSchedule(NamedTuple):
    rows: int


def space(problem: Problem, target: Target) -> list[CudaSchedule]:
    return [CudaSchedule(LARGE_TILE)]
