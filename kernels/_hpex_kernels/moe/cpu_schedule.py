from typing import NamedTuple

from _hpex_kernels.kernel import Target
from _hpex_kernels.moe.problem import Problem, Scratch, Sizes


class CpuSchedule(NamedTuple):
    rows: int

    def scratch(self, problem: Problem, sizes: Sizes, workers: int) -> Scratch:
        pairs = sizes.tokens * sizes.top_k
        return Scratch(4 * (pairs + sizes.experts + 1), 4 * pairs * sizes.inner, 4 * pairs * sizes.hidden)

    def peaks_scratch(self, problem: Problem, sizes: Sizes, workers: int) -> Scratch:
        return Scratch(0, 0, 4 * sizes.experts * workers)


def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    return [CpuSchedule(64)]
