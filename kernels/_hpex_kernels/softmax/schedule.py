from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from _hpex_kernels.kernel import LARGER_THAN_CACHE, Dtype, Kernel, Target, access_lanes, next_power_of_two
from _hpex_kernels.row_schedule import CpuRows, RowSchedule, cpu_row_space, cuda_row_space

_MIN_CAPACITY, _MAX_CAPACITY = 64, 65536

LONGEST_READ_AHEAD = 256 << 10
"""The bytes of a row beyond which the next would push it out of a CPU's second cache."""


class Problem(NamedTuple):
    """In backward, `input` is the dtype of the probabilities and their gradient."""

    input: Dtype
    output: Dtype
    capacity: int
    """The bucket of the row width, from `capacity_for`. The width itself is a run-time argument."""
    aligned: bool
    fast: bool = False

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.input, self.output) if self.aligned else 1


class MaskedProblem(NamedTuple):
    """`softmax(input * scale + mask)` over a span of each row. A type of its own, as stored tuning results know a
    problem by its text."""

    input: Dtype
    output: Dtype
    capacity: int
    aligned: bool
    mask: Dtype | None
    spans: bool
    """Whether columns may be hidden. By what, a triangle or tensors of bounds, is known only at run time."""

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.input, self.output, self.mask) if self.aligned else 1


class ScaledProblem(NamedTuple):
    """A masked softmax with no spans, whose logits and result have scales on the device. Either end may be FP8."""

    input: str
    output: str
    capacity: int
    aligned: bool
    mask: Dtype | None

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.input, self.output, self.mask) if self.aligned else 1


AnyProblem = Problem | MaskedProblem | ScaledProblem


def is_fast(problem: AnyProblem) -> bool:
    return isinstance(problem, Problem) and problem.fast


def mask_dtype(problem: AnyProblem) -> Dtype | None:
    return None if isinstance(problem, Problem) else problem.mask


def capacity_for(width: int, target: Target) -> int:
    """Widths grow with the sequence, so many share one program. The last bucket is too wide for registers, and
    takes rows of any width; so does every CPU program."""
    return _MAX_CAPACITY if target.is_cpu else min(max(next_power_of_two(width), _MIN_CAPACITY), _MAX_CAPACITY)


def _forward_space(problem: AnyProblem, target: Target) -> Sequence[RowSchedule]:
    if target.is_cpu:
        space = cpu_row_space(CpuRows(ways=4, prefetches_output=True))
        return [rows for rows in space if rows.streams_from is None or not problem.output.startswith("float8")]
    # A mask takes as many registers as the row. So does a span, where each column has a guard of its own.
    is_heavy = not isinstance(problem, Problem) and (problem.mask or not problem.aligned)
    shapes = cuda_row_space(problem.capacity, problem.cuda_lanes, values=16, most_values=32 if is_heavy else 64)
    has_bytes = any(dtype.startswith("float8") for dtype in (problem.input, problem.output))
    return [rows for rows in shapes if rows.lanes != 2 or not has_bytes]  # FP8 is moved singly or in whole words


def _backward_space(problem: AnyProblem, target: Target) -> Sequence[RowSchedule]:
    if target.is_cpu:  # two inputs pass through the cache beside the output
        return cpu_row_space(CpuRows(ways=4, streams_from=LARGER_THAN_CACHE // 2))
    return cuda_row_space(problem.capacity, problem.cuda_lanes, values=16, most_values=32)


FORWARD = Kernel("softmax", _forward_space, "softmax.cpu.forward:forward", "softmax.cuda.forward:forward")
BACKWARD = Kernel(
    "softmax_backward", _backward_space, "softmax.cpu.backward:backward", "softmax.cuda.backward:backward"
)
MASKED_FORWARD = replace(FORWARD, name="masked_softmax")
SCALED_FORWARD = replace(FORWARD, name="softmax_fp8")
MASKED_BACKWARD = replace(BACKWARD, name="masked_softmax_backward")
