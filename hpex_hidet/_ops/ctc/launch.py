"""Turns a call of either CTC op into a launch."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.ctc.schedule import BACKWARD, FORWARD, SHORT_TARGET, Call, Problem, scratch_floats
from hpex_hidet._ops import layout
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.ctc import validation
from hpex_hidet._ops.op import Launch
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

_STATES_PER_WORKER = 1 << 13  # fewer are swept sooner than another thread can be woken
_SMALL_TABLE = 1 << 19  # frames times labels; a larger one is worth reading the lengths for


class _Fault(ctypes.c_int32):
    def data_ptr(self) -> int:
        return ctypes.addressof(self)


class _RaisingPlan(Plan[Any]):
    """A CPU kernel reports bad data, so that good data costs the host no checks."""

    def __init__(self, plan: Plan[Any]) -> None:
        vars(self).update(vars(plan))

    def launch(self, tensors: Sequence[Any], scalars: Sequence[float]) -> None:
        fault: Any = _Fault()
        super().launch((*tensors, fault), scalars)
        if fault.value:
            validation.check_values(*tensors[:4])


def _readable(integers: Tensor, place: torch.device) -> Tensor:
    dtype = torch.int32 if integers.dtype is torch.int32 else torch.int64
    if integers.dtype is not dtype or integers.device != place:
        # Pinned memory would be read later, when the caller may have changed it.
        integers = integers.to(place, dtype, non_blocking=not integers.is_pinned())
    return layout.with_dense_rows(integers)


def launch_for(
    device: Device, tensors: Sequence[Tensor], loss: Tensor, dx: Tensor | None, options: tuple[int, str, bool]
) -> Launch | None:
    """In backward, which fills `dx`, `loss` is the loss's gradient. None if the launch has been made already."""
    validation.check_sizes(*tensors[:2])
    log_probs, is_cpu, is_backward = layout.with_dense_rows(tensors[0]), device.target.is_cpu, dx is not None
    if not log_probs.is_cpu and any(tensor.is_cpu for tensor in tensors):
        validation.check_values(*tensors)
    targets, input_lengths, target_lengths = integers = [_readable(tensor, log_probs.device) for tensor in tensors[1:]]
    frames, batch, classes = validation.sizes_of(log_probs)
    width, concatenated = targets.shape[-1], targets.dim() == 1

    longest = min(width, frames)
    reads_lengths = is_cpu and is_backward and frames * longest > _SMALL_TABLE
    if reads_lengths:
        longest = min(longest, max(int(target_lengths.max()), 0))
    typical = min(longest, width // batch) if concatenated else longest
    states = frames * batch * (typical + 8 + is_backward * classes // 8)
    blank, reduction, zero_infinity = options
    call = Call(
        frames,
        batch,
        classes,
        *log_probs.stride()[:2],
        width,
        targets.stride(0),
        concatenated,
        longest,
        *(tensor.dtype is torch.int64 for tensor in integers),
        blank,
        validation.REDUCTIONS[reduction],
        zero_infinity,
        max(min(states // _STATES_PER_WORKER, batch, device.processors()), 1),
        *(() if dx is None else (loss.stride(0) if loss.dim() else 0, *dx.stride()[:2])),
    )

    short = not is_cpu and typical <= SHORT_TARGET
    aligned = dx is None or layout.aligned(device, log_probs, dx)
    problem = Problem(DTYPE_NAMES[log_probs.dtype], DTYPE_NAMES[loss.dtype], short, aligned)
    chosen = plan(BACKWARD if is_backward else FORWARD, problem, device, (batch, frames, classes, typical))
    scratch = log_probs.new_empty(scratch_floats(call, device.target, is_backward), dtype=torch.float32)
    outputs = (loss, scratch) if dx is None else (loss, dx, scratch)
    arguments = log_probs, targets, input_lengths, target_lengths, *outputs
    launch = Launch(_RaisingPlan(chosen) if is_cpu else chosen, arguments, call, scratch)
    if reads_lengths:  # a later call with the same shapes may need more scratch
        launch.start()
        return None
    return launch
