from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.matmul.tiling import Tiling, tilings

CpuSchedule = Tiling


def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    return [tiling if problem.few_rows else tiling._replace(few_rows=0) for tiling in tilings(target)]
