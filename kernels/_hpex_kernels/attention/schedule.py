import functools
from collections.abc import Sequence
from typing import Any, Protocol

from _hpex_kernels.attention import cpu_schedule, cuda_backward_schedule, cuda_schedule, hopper_schedule
from _hpex_kernels.attention.cuda_schedule import LEAST_SPLIT_KEYS, SPLIT_COST_KEYS, Tiles, keys_in_sight, query_tiles
from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import Kernel, Target, ceil_div

_HOPPER_TIME = 0.6  # of a key with `wgmma`, against `mma.sync`: 483 to 293 TFLOP/s in FlashAttention-3's paper


class DecodeSchedule(Protocol):
    def splits(self, heads: int, rows: int, keys: int, processors: int) -> int:
        """Into how many parts to cut the keys of each of `heads` heads, which serve `rows` query rows each.
        With one part, `partials` is not used."""


class BackwardSchedule(Protocol):
    def splits(self, sizes: Sizes, processors: int) -> int:
        """Into how many parts to cut the query rows that share one head of keys."""

    def scratch_floats(self, problem: Problem, sizes: Sizes, splits: int) -> int:
        """The size of `scratch`, which starts with any contents."""


def _forward_space(problem: Problem, target: Target) -> Sequence[Any]:
    if target.is_cpu:
        return cpu_schedule.forward_space(problem, target)
    hoppers = [] if problem.split else hopper_schedule.forward_space(problem, target)
    return [*hoppers, *cuda_schedule.forward_space(problem, target)]


@functools.cache
def _defaults(problem: Problem, target: Target) -> tuple[Any, Tiles]:
    """With whole keys, and with split ones."""
    return _forward_space(problem, target)[0], _forward_space(problem._replace(split=True), target)[0]


def is_worth_splitting(problem: Problem, sizes: Sizes, target: Target, processors: int) -> bool:
    """Whether `FORWARD` would end sooner with `split`. A time is the scores that the busiest multiprocessor finds."""
    keys = keys_in_sight(problem, sizes)
    if target.is_cpu or problem.keeps == "scores" or keys < 2 * LEAST_SPLIT_KEYS:
        return False
    whole, split = _defaults(problem, target)
    blocks = query_tiles(sizes, split.rows) * split.slices(problem)
    if blocks >= processors * split.resident:
        return False
    splits = split.forward_splits(problem, sizes, processors)
    split_time = ceil_div(blocks * splits, processors) * split.rows * (keys / splits + SPLIT_COST_KEYS)
    whole_blocks, pace = (blocks, 1.0) if isinstance(whole, Tiles) else (query_tiles(sizes, whole.rows), _HOPPER_TIME)
    return bool(split_time < ceil_div(whole_blocks, processors) * whole.rows * keys * pace)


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
