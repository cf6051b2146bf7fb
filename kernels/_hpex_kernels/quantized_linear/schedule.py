from collections.abc import Sequence

from _hpex_kernels.kernel import Kernel, Target
from _hpex_kernels.quantized_linear import cpu_schedule, cuda_schedule
from _hpex_kernels.quantized_linear.problem import Problem


def _space(problem: Problem, target: Target) -> Sequence[cpu_schedule.CpuSchedule | cuda_schedule.CudaSchedule]:
    return cpu_schedule.space(problem, target) if target.is_cpu else cuda_schedule.space(problem)


QUANTIZED_LINEAR = Kernel("quantized_linear", _space, "quantized_linear.cpu:build", "quantized_linear.cuda:build")
