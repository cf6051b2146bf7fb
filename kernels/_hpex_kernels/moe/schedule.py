"""`MIXTURE`'s and `BACKWARD`'s schedules have `scratch(problem, sizes, workers)`, and `PEAKS`'s a `peaks_scratch`."""

from _hpex_kernels.kernel import Kernel, Target
from _hpex_kernels.lib.tiling import Tiling
from _hpex_kernels.moe import cpu_schedule, cuda_schedule, hopper_schedule
from _hpex_kernels.moe.problem import MOST_EXPERTS, MatrixProblem, Problem, Sizes

Schedule = cpu_schedule.CpuSchedule | cuda_schedule.CudaSchedule

FEW_EXPERTS = 160  # their addresses and a stage's other arguments fit 4,096 bytes
FEW_ROWS = 16


def most_experts(experts: int) -> int:
    return FEW_EXPERTS if experts <= FEW_EXPERTS else MOST_EXPERTS


def for_cuda(problem: Problem, sizes: Sizes, aligned: bool) -> Problem:
    return problem._replace(
        most_experts=most_experts(sizes.experts),
        aligned=aligned,
        few_rows=sizes.tokens * sizes.top_k <= FEW_ROWS * sizes.experts,
    )


def _space(problem: Problem, target: Target) -> list[Schedule]:
    return [*(cpu_schedule if target.is_cpu else cuda_schedule).space(problem, target)]


def _mixture_space(problem: Problem, target: Target) -> list[Schedule | hopper_schedule.HopperSchedule]:
    return [*hopper_schedule.space(problem, target), *_space(problem, target)]


def _matrix_space(problem: MatrixProblem, target: Target) -> list[cpu_schedule.CpuSchedule | Tiling]:
    return [*(cpu_schedule.space(problem, target) if target.is_cpu else cuda_schedule.matrix_space(problem, target))]


MIXTURE = Kernel("moe", _mixture_space, "moe.cpu:mixture", "moe.cuda:mixture")
PEAKS = Kernel("moe_peaks", _space, "moe.cpu:peaks", "moe.cuda:peaks")
BACKWARD = Kernel("moe_backward", _space, "moe.cpu:backward", "moe.cuda:backward")
MATRIX_GRADIENT = Kernel("moe_matrix_gradient", _matrix_space, "moe.cpu:matrix_gradient", "moe.cuda:matrix_gradient")
