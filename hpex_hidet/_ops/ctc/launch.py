"""Turns a call of either CTC op into a launch."""

import torch
from torch import Tensor

from _hpex_kernels.ctc.schedule import BACKWARD, FORWARD, Call, Problem, capacity_for, scratch_floats
from hpex_hidet._ops._core import layout
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.faults import RaisingPlan
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.ctc import validation
from hpex_hidet._ops.ctc.arguments import Backward, Forward
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

_LABELS_PER_WORKER = 1 << 13  # over all frames; fewer are swept sooner than another thread can be woken
_SMALL_TABLE = 1 << 19  # frames times labels; a larger one is worth reading the lengths for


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


def _describe(given: Forward | Backward) -> Call:
    log_probs, (targets, input_lengths, target_lengths) = given.log_probs, given.integers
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
        blank=given.blank,
        reduction=validation.REDUCTIONS[given.reduction],
        zero_infinity=given.zero_infinity,
    )


def launch(device: Device, given: Forward | Backward, loss: Tensor, dx: Tensor | None) -> Repeat | None:
    """In backward, which fills `dx`, `loss` is the loss's gradient."""
    validation.check_sizes(given.log_probs, given.targets)
    log_probs, is_cpu, is_backward = layout.with_dense_rows(given.log_probs), device.target.is_cpu, dx is not None
    if not log_probs.is_cpu:
        validation.check_values(log_probs, *given.integers)
    targets, input_lengths, target_lengths = (_readable(tensor, log_probs.device) for tensor in given.integers)
    inputs = dict(log_probs=log_probs, targets=targets, input_lengths=input_lengths, target_lengths=target_lengths)

    call = _describe(given.replace(**inputs))
    if dx is not None:
        grad_stride = loss.stride(0) if loss.dim() else 0
        call = call._replace(grad_stride=grad_stride, dx_frame_stride=dx.stride(0), dx_sequence_stride=dx.stride(1))
    if reads_lengths := is_cpu and is_backward and call.frames * call.longest > _SMALL_TABLE:
        call = call._replace(longest=min(call.longest, max(int(target_lengths.max()), 0)))
    call = call._replace(workers=_workers(call, device, is_backward))

    labels, aligned = _typical_labels(call), dx is None or layout.aligned(device, log_probs, dx)
    problem = Problem(
        DTYPE_NAMES[log_probs.dtype], DTYPE_NAMES[loss.dtype], capacity_for(labels, device.target), aligned
    )
    chosen = plan(
        BACKWARD if is_backward else FORWARD, problem, device, (call.batch, call.frames, call.classes, labels)
    )
    scratch = log_probs.new_empty(scratch_floats(call, device.target, is_backward), dtype=torch.float32)
    chosen = RaisingPlan(chosen, lambda *tensors: validation.check_values(*tensors[:4])) if is_cpu else chosen
    started = chosen.launch(**inputs, loss=loss, grad=loss, dx=dx, scratch=scratch, fault=None, scalars=call)
    return None if reads_lengths else Repeat(started, scratch)  # a later call with these shapes may need more scratch
