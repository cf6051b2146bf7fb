from collections.abc import Sequence
from typing import NamedTuple

from _hpex_kernels.kernel import Dtype, Kernel, Target, access_lanes
from _hpex_kernels.row_schedule import CpuRows, RowSchedule, cpu_row_space, cuda_row_space


class Problem(NamedTuple):
    input: Dtype
    weight: Dtype | None
    output: Dtype
    width: int
    aligned: bool
    """Whether every row starts on a 16-byte boundary and is a multiple of 16 bytes long."""
    statistics: bool
    """Whether forward stores each row's 1 / rms, and backward reads it in place of computing it."""

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.input, self.weight, self.output) if self.aligned else 1


def _forward_space(problem: Problem, target: Target) -> Sequence[RowSchedule]:
    if target.is_cpu:
        return cpu_row_space(CpuRows(ways=4))
    return cuda_row_space(problem.width, problem.cuda_lanes, values=16, most_values=64)


def _backward_space(problem: Problem, target: Target) -> Sequence[RowSchedule]:
    if target.is_cpu:
        return cpu_row_space(CpuRows(ways=4))
    # A thread holds three values a column: the input, its gradient and the weight's.
    default, *others = cuda_row_space(problem.width, problem.cuda_lanes, values=16, most_values=16)
    # More blocks hide more latency, but each leaves a partial sum of the weight's gradient.
    return [default, *(default._replace(resident=blocks) for blocks in (2, 8)), *others, default._replace(resident=1)]


FORWARD = Kernel("rms_norm", _forward_space, "rms_norm.cpu:forward", "rms_norm.cuda:forward")
BACKWARD = Kernel("rms_norm_backward", _backward_space, "rms_norm.cpu:backward", "rms_norm.cuda:backward")
