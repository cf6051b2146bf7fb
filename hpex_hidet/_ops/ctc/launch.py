"""Turns a call of either CTC op into a launch."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.ctc.schedule import BACKWARD, FORWARD, Call, Problem, capacity_for, scratch_floats
from hpex_hidet._ops import layout
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.ctc import validation
from hpex_hidet._ops.op import Launch
from hpex_hidet._runtime.device import Device, Fault
from hpex_hidet._runtime.plans import Plan, plan

_LABELS_PER_WORKER = 1 << 13  # over all frames; fewer are swept sooner than another thread can be woken
_SMALL_TABLE = 1 << 19  # frames times labels; a larger one is worth reading the lengths for


class _RaisingPlan(Plan[Any]):
    """For the CPU's kernels, which take a `Fault` after their tensors."""

    def __init__(self, plan: Plan[Any]) -> None:
        vars(self).update(vars(plan))

    def launch(self, tensors: Sequence[Any], scalars: Sequence[float]) -> None:
        fault = Fault()
        super().launch((*tensors, fault), scalars)
        if fault.value:
            validation.check_values(*tensors[:4])


def _readable(integers: Tensor, place: torch.device) -> Tensor:
    dtype = torch.int32 if integers.dtype is torch.int32 else torch.int64
    if integers.dtype is not dtype or integers.device != place:
        # Pinned memory would be read later, when the caller may have changed it.
        integers = integers.to(place, dtype, non_blocking=not integers.is_pinned())
    return layout.with_dense_rows(integers)


def _typical_labels(call: Call) -> int:
    return min(call.longest, call.width // call.batch) if call.concatenated else call.longest


def _workers(call: Call, device: Device, is_backward: bool) -> int:
    """A frame costs about as much as eight labels, and so do 64 classes of its gradient."""
    labels = call.frames * call.batch * (_typical_labels(call) + 8 + is_backward * call.classes // 8)
    return max(min(labels // _LABELS_PER_WORKER, call.batch, device.processors()), 1)


def _describe(tensors: Sequence[Tensor], blank: int, reduction: str, zero_infinity: bool) -> Call:
    log_probs, targets, input_lengths, target_lengths = tensors
    frames, batch, classes = validation.sizes_of(log_probs)
    return Call(
        frames=frames,
        batch=batch,
        classes=classes,
        frame_stride=log_probs.stride(0),
        sequence_stride=log_probs.stride(1),
        width=targets.shape[-1],
        target_stride=targets.stride(0),
        concatenated=targets.dim() == 1,
        longest=min(targets.shape[-1], frames),
        wide_targets=targets.dtype is torch.int64,
        wide_input_lengths=input_lengths.dtype is torch.int64,
        wide_target_lengths=target_lengths.dtype is torch.int64,
        blank=blank,
        reduction=validation.REDUCTIONS[reduction],
        zero_infinity=zero_infinity,
    )


def launch_for(
    device: Device, tensors: Sequence[Tensor], loss: Tensor, dx: Tensor | None, options: tuple[int, str, bool]
) -> Launch | None:
    """In backward, which fills `dx`, `loss` is the loss's gradient. None if the launch has been made already."""
    validation.check_sizes(*tensors[:2])
    log_probs, is_cpu, is_backward = layout.with_dense_rows(tensors[0]), device.target.is_cpu, dx is not None
    if not log_probs.is_cpu:
        validation.check_values(*tensors)
    inputs = [log_probs, *(_readable(tensor, log_probs.device) for tensor in tensors[1:])]

    call = _describe(inputs, *options)
    if dx is not None:
        grad_stride = loss.stride(0) if loss.dim() else 0
        call = call._replace(grad_stride=grad_stride, dx_frame_stride=dx.stride(0), dx_sequence_stride=dx.stride(1))
    if reads_lengths := is_cpu and is_backward and call.frames * call.longest > _SMALL_TABLE:
        call = call._replace(longest=min(call.longest, max(int(inputs[3].max()), 0)))
    call = call._replace(workers=_workers(call, device, is_backward))

    labels, aligned = _typical_labels(call), dx is None or layout.aligned(device, log_probs, dx)
    problem = Problem(
        DTYPE_NAMES[log_probs.dtype], DTYPE_NAMES[loss.dtype], capacity_for(labels, device.target), aligned
    )
    chosen = plan(
        BACKWARD if is_backward else FORWARD, problem, device, (call.batch, call.frames, call.classes, labels)
    )
    scratch = log_probs.new_empty(scratch_floats(call, device.target, is_backward), dtype=torch.float32)
    outputs = (loss, scratch) if dx is None else (loss, dx, scratch)
    launch = Launch(_RaisingPlan(chosen) if is_cpu else chosen, (*inputs, *outputs), call, scratch)
    if reads_lengths:  # a later call with the same shapes may need more scratch, so it must not be remembered
        launch.start()
        return None
    return launch
