from collections.abc import Sequence
from typing import Any, Protocol

from _hpex_kernels.attention import cpu_schedule, cuda_backward_schedule, cuda_schedule, hopper_schedule
from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import Kernel, Target


class DecodeSchedule(Protocol):
    def splits(self, heads: int, rows: int, keys: int, processors: int) -> int:
        """Into how many parts to cut the keys of each of `heads` heads, which serve `rows` query rows each.
        With one part, `partials` is null."""


class BackwardSchedule(Protocol):
    def splits(self, sizes: Sizes, processors: int) -> int:
        """Into how many parts to cut the query rows that share one head of keys."""

    def scratch_floats(self, problem: Problem, sizes: Sizes, splits: int) -> int:
        """The size of `scratch`, which starts with any contents."""


def _forward_space(problem: Problem, target: Target) -> Sequence[Any]:
    if target.is_cpu:
        return cpu_schedule.forward_space(problem, target)
    return [*hopper_schedule.forward_space(problem, target), *cuda_schedule.forward_space(problem, target)]


def _decode_space(problem: Problem, target: Target) -> Sequence[DecodeSchedule]:
    return (cpu_schedule if target.is_cpu else cuda_schedule).decode_space(problem, target)


def _backward_space(problem: Problem, target: Target) -> Sequence[BackwardSchedule]:
    if target.is_cpu:
        return cpu_schedule.backward_space(problem, target)
    return [*hopper_schedule.backward_space(problem, target), *cuda_backward_schedule.backward_space(problem, target)]


FORWARD = Kernel("attention", _forward_space, "attention.cpu.forward:build", "attention.cuda.forward:build")
DECODE = Kernel("attention_decode", _decode_space, "attention.cpu.decode:build", "attention.cuda.decode:build")
BACKWARD = Kernel(
    "attention_backward", _backward_space, "attention.cpu.backward:build", "attention.cuda.backward:build"
)
DROPOUT_MASK: Kernel[None, None] = Kernel(
    "dropout_mask", lambda problem, target: [None], "attention.dropout:mask_on_cpu", "attention.dropout:mask_on_cuda"
)
