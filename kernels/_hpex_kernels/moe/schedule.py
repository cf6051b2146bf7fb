"""Each target's schedule has `scratch(problem, sizes, workers)` and `peaks_scratch(problem, sizes, workers)`."""

from _hpex_kernels.kernel import Kernel, Target
from _hpex_kernels.moe import cpu_schedule, cuda_schedule
from _hpex_kernels.moe.problem import Problem

Schedule = cpu_schedule.CpuSchedule | cuda_schedule.CudaSchedule


def _space(problem: Problem, target: Target) -> list[Schedule]:
    return [*(cpu_schedule if target.is_cpu else cuda_schedule).space(problem, target)]


MIXTURE = Kernel("moe", _space, "moe.cpu:mixture", "moe.cuda:mixture")
PEAKS = Kernel("moe_peaks", _space, "moe.cpu:peaks", "moe.cuda:peaks")
