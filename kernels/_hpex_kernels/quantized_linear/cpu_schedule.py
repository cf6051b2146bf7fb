"""How the CPU tiles the product, and cuts it into tasks."""

from _hpex_kernels.kernel import Target
from _hpex_kernels.quantized_linear.problem import Problem

CpuSchedule = tuple[()]


def space(problem: Problem, target: Target) -> list[CpuSchedule]:
    return []
