"""The input is `[outer, length, inner]`, and the output `[outer, ceil(length / piece), inner]`."""

from typing import NamedTuple

from _hpex_kernels.kernel import Kernel, Target

ALIGNMENT = 16


class Problem(NamedTuple):
    input: str
    output: str
    along_rows: bool
    """Whether `inner` is 1, so that a sum's terms are neighbours."""
    aligned: bool
    """Whether the input's address and the length of its last axis are multiples of `ALIGNMENT`."""


def piece_for(along_rows: bool) -> int:
    """The most terms of one sum: few enough that the sums fill a GPU, and that rounding errors stay small."""
    return 8192 if along_rows else 64


class CudaSchedule(NamedTuple):
    threads: int
    unroll: int
    """The accesses that a thread has in flight."""


class CpuSchedule(NamedTuple):
    ways: int
    """Vectors of sums."""


def _space(problem: Problem, target: Target) -> list[CudaSchedule | CpuSchedule]:
    if target.is_cpu:
        return [CpuSchedule(ways) for ways in (8, 4, 2)]
    return [CudaSchedule(*shape) for shape in ((128, 4), (256, 4), (128, 8), (256, 2))]


SUM = Kernel("fp8_sum", _space, "fp8_sum.cpu:sum_pieces", "fp8_sum.cuda:sum_pieces")
