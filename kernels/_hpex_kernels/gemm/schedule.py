from collections.abc import Sequence

from _hpex_kernels.gemm import cpu_schedule, cuda_schedule, hopper_schedule
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Kernel, Target
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from _hpex_kernels.lib.tiling import Tiling


def _space(problem: Problem, target: Target) -> Sequence[cpu_schedule.CpuSchedule | HopperTiling | Tiling]:
    if target.is_cpu:
        return cpu_schedule.space(problem, target)
    return [*hopper_schedule.space(problem, target), *cuda_schedule.space(problem, target)]


GEMM = Kernel("fp8_gemm", _space, "gemm.cpu:gemm", "gemm.cuda:gemm")
LINEAR = Kernel("linear", _space, "gemm.cpu:gemm", "gemm.cuda:gemm")
