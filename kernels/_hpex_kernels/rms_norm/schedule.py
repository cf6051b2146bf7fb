from collections.abc import Sequence
from typing import NamedTuple

from _hpex_kernels.kernel import Dtype, Kernel, Target, access_lanes
from _hpex_kernels.row_schedule import CpuRows, CudaRows, RowSchedule, cpu_row_space, cuda_row_space


class Problem(NamedTuple):
    input: Dtype
    weight: Dtype | None
    output: Dtype
    width: int
    aligned: bool
    """Whether every row starts on a 16-byte boundary and is a multiple of 16 bytes long."""
    statistics: bool
    """Whether forward stores each row's 1 / rms, and backward reads it in place of computing it."""
    centered: bool = False
    """Whether each row first loses its mean, as in LayerNorm."""
    bias: Dtype | None = None
    residual: Dtype | None = None
    """Forward adds it to the input, and stores and normalizes the sum. Backward adds it to the input's gradient."""
    offset: float = 0.0
    """What is added to the weight."""

    @property
    def sum(self) -> Dtype:
        """Of what forward normalizes."""
        return self.input if self.residual in (None, self.input) else "float32"

    @property
    def parameters(self) -> int:
        """How many of the weight and the bias there are. A worker sums their gradients in so many rows."""
        return (self.weight is not None) + (self.bias is not None)

    @property
    def is_plain(self) -> bool:
        """Any other problem takes more of a CUDA thread's registers for each column."""
        return not (self.centered or self.bias or self.residual)

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.sum, self.weight, self.bias, self.output) if self.aligned else 1


def _forward_space(problem: Problem, target: Target) -> Sequence[RowSchedule]:
    if target.is_cpu:
        return cpu_row_space(CpuRows(ways=4))
    most_values = 64 if problem.is_plain else 32
    return cuda_row_space(problem.width, problem.cuda_lanes, values=16, most_values=most_values)


def _with_room(schedule: CudaRows, width: int) -> CudaRows:
    """The largest blocks leave a thread 128 registers, which hold more than 8 columns only of a plain problem."""
    if not schedule.held or schedule.threads * schedule.rows < 512 or width <= 8 * schedule.threads:
        return schedule
    return schedule._replace(rows=schedule.rows // 2) if schedule.rows > 1 else schedule._replace(held=False, unroll=2)


def _backward_space(problem: Problem, target: Target) -> Sequence[RowSchedule]:
    if target.is_cpu:
        return cpu_row_space(CpuRows(ways=2 if problem.centered else 4))  # which takes four sums, not two
    # A thread holds three values a column: the input, its gradient and the weight's.
    space = cuda_row_space(problem.width, problem.cuda_lanes, values=16, most_values=16)
    default, *others = space if problem.is_plain else dict.fromkeys(_with_room(one, problem.width) for one in space)
    # More blocks hide more latency, but each leaves a partial sum of the weight's gradient.
    return [default, *(default._replace(resident=blocks) for blocks in (2, 8)), *others, default._replace(resident=1)]


FORWARD = Kernel("rms_norm", _forward_space, "rms_norm.cpu:forward", "rms_norm.cuda:forward")
BACKWARD = Kernel("rms_norm_backward", _backward_space, "rms_norm.cpu:backward", "rms_norm.cuda:backward")
