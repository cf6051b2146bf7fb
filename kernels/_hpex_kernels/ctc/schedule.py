from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

from _hpex_kernels.kernel import Dtype, Kernel, Target, access_lanes, ceil_div

REDUCTIONS = NONE, MEAN, SUM = range(3)

_CAPACITIES = 64, 256, 512
HEADER = 8
"""Scratch starts with this many floats for each sequence: its place in the targets, and its likelihood."""
MARGIN = 16
"""Floats around each of a CPU worker's rows, which vectors may run into."""
ROWS = 8
"""A CPU worker has this many rows, each with a float for every pair of states."""


class Problem(NamedTuple):
    input: Dtype
    loss: Dtype
    capacity: int
    """The bucket of a typical target's pairs, from `capacity_for`. Any program takes any length."""
    aligned: bool

    @property
    def cuda_lanes(self) -> int:
        return access_lanes(self.input) if self.aligned else 1


class Call(NamedTuple):
    """The run-time scalars: integers on the host, and expressions in a kernel."""

    frames: Any
    batch: Any
    classes: Any
    frame_stride: Any
    sequence_stride: Any
    width: Any
    """The last axis of the targets."""
    target_stride: Any
    concatenated: Any
    longest: Any
    """No target that can be aligned has more labels."""
    wide_targets: Any
    """Whether they are int64, or else int32. They are read too seldom to deserve a program for each."""
    wide_input_lengths: Any
    wide_target_lengths: Any
    blank: Any
    reduction: Any
    zero_infinity: Any
    workers: Any = 1
    grad_stride: Any = 0
    dx_frame_stride: Any = 0
    dx_sequence_stride: Any = 0


class CpuSweeps(NamedTuple):
    ahead: int
    """How many frames early a worker prefetches, if at all."""
    dealt: bool
    """Whether workers take sequences in turn, which evens out a sorted batch, or else in runs."""


class CudaSweeps(NamedTuple):
    threads: int
    """Each holds one pair of states. A longer target is swept in strips."""
    ahead: int
    """How many frames a thread loads at once, while it works on as many."""
    tile: int = 1024
    """How many classes of one frame's gradient a warp writes."""


def capacity_for(labels: int, target: Target) -> int:
    return 0 if target.is_cpu else next((pairs for pairs in _CAPACITIES if labels < pairs), _CAPACITIES[-1])


def row_pitch(labels: Any) -> Any:
    return (ceil_div(labels + 1, MARGIN) + 1) * MARGIN


def worker_floats(call: Call, backward: bool) -> Any:
    """A CPU worker's rows, and in backward a share for each class and the reverse sweep's table."""
    rows = MARGIN + ROWS * row_pitch(call.longest)
    return rows + row_pitch(call.classes) + call.frames * 2 * row_pitch(call.longest) if backward else rows


def scratch_floats(call: Call, target: Target, backward: bool) -> int:
    if target.is_cpu:
        return MARGIN * ceil_div(HEADER * call.batch, MARGIN) + call.workers * worker_floats(call, backward)
    edges, labels = call.batch * (call.frames + 1), call.width if call.concatenated else call.batch * call.longest
    return HEADER * call.batch + (4 * (edges + call.frames * labels) if backward else 2 * edges)


def _forward_space(problem: Problem, target: Target) -> Sequence[Any]:
    if target.is_cpu:
        return [CpuSweeps(*choice) for choice in product((2, 0, 6), (True, False))]
    widths = problem.capacity, problem.capacity // 2, 128 if problem.capacity == 512 else 2 * problem.capacity
    return [CudaSweeps(*choice) for choice in product(widths, (8, 4))]


def _backward_space(problem: Problem, target: Target) -> Sequence[Any]:
    space = _forward_space(problem, target)
    return space if target.is_cpu else [*space, space[0]._replace(tile=512), space[0]._replace(tile=2048)]


FORWARD = Kernel("ctc_loss", _forward_space, "ctc.cpu:forward", "ctc.cuda:forward")
BACKWARD = Kernel("ctc_loss_backward", _backward_space, "ctc.cpu:backward", "ctc.cuda:backward")
