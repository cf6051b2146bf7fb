from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.matmul.tiling import Tiling, tilings, useful_workers

CpuSchedule = Tiling


def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    return [tiling if problem.few_rows else tiling._replace(few_rows=0) for tiling in tilings(target)]


def workers_and_scratch(
    problem: Problem, schedule: CpuSchedule, target: Target, sizes: tuple[int, int, int, int], threads: int
) -> tuple[int, int]:
    """How many of the threads should share a product of (batches, rows, columns, depth), and their bytes of scratch."""
    batches, rows, columns, depth = sizes
    return useful_workers(batches * rows, columns, depth, threads), 0
