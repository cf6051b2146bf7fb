"""The two ops, their autograd Function, and the forms of call that `F.ctc_loss` takes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.ctc import reference, validation
from hpex_hidet._ops.ctc.arguments import Backward, Forward
from hpex_hidet._ops.ctc.launch import launch
from hpex_hidet._ops.ctc.small_calls import CTC
from hpex_hidet._runtime.device import Device

Lengths = Tensor | Sequence[int]


def _loss_shape(log_probs: Tensor, reduction: str) -> tuple[int, ...]:
    return log_probs.shape[1:-1] if reduction == "none" else ()


def _allocate(call: Forward) -> Tensor:
    validation.check_shapes(call.log_probs, call.integers, call.blank, call.reduction)
    return call.log_probs.new_empty(_loss_shape(call.log_probs, call.reduction), dtype=call.dtype)


def _run(device: Device, loss: Tensor, call: Forward) -> Repeat | None:
    if not call.input_lengths.numel():
        loss.fill_(math.nan if call.reduction == "mean" else 0.0)
        return None
    return launch(device, call, loss, None)


def _allocate_backward(call: Backward) -> Tensor:
    log_probs, grad, reduction = call.log_probs, call.grad, call.reduction
    validation.check_shapes(log_probs, call.integers, call.blank, reduction)
    checks.has_dtype("grad", grad)
    checks.has_shape("grad", grad, _loss_shape(log_probs, reduction))
    checks.is_beside("grad", grad, log_probs)
    shape = log_probs.shape
    # Where it was transposed from [N, T, C], the log-softmax then gets a contiguous gradient.
    if len(shape) == 3 and log_probs.stride(0) < log_probs.stride(1):
        return log_probs.new_empty_strided(shape, (shape[2], shape[0] * shape[2], 1))
    return log_probs.new_empty(shape)


def _run_backward(device: Device, dx: Tensor, call: Backward) -> Repeat | None:
    return launch(device, call, call.grad, dx) if dx.numel() else None


def _in_torch(call: Forward | Backward) -> Tensor:
    """Its kernels take labels on trust, and read out of bounds."""
    validation.check_values(call.log_probs, *(integers.cpu() for integers in call.integers))
    return reference.forward(*call) if isinstance(call, Forward) else reference.backward(*call)


_TAGS = capture.USES_THE_HOST  # where the targets and lengths may be
forward_op = Op("ctc_loss", Forward, _allocate, _run, reference.forward, CTC, _in_torch, tags=_TAGS)
backward_op = Op(
    "ctc_loss_backward", Backward, _allocate_backward, _run_backward, reference.backward, CTC, _in_torch, tags=_TAGS
)


def _as_lengths(name: str, lengths: Lengths) -> Tensor:
    if isinstance(lengths, Tensor):
        checks.is_tensor(name, lengths)
        return lengths if lengths.dim() == 1 else lengths.reshape(-1)
    if not isinstance(lengths, (tuple, list)) or not all(isinstance(n, (int, numbers.Integral)) for n in lengths):
        raise TypeError(f"{name} must be a tensor or a sequence of integers, got {lengths!r:.80}")
    return torch.tensor(lengths, dtype=torch.int64, device="cpu")


def op_arguments(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> tuple[Any, ...]:
    checks.is_tensor("log_probs", log_probs)
    checks.is_tensor("targets", targets)
    if not isinstance(blank, (int, numbers.Integral)):
        raise TypeError(f"blank must be an integer, got {type(blank).__name__}")
    if not isinstance(reduction, str):
        raise TypeError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    lengths = _as_lengths("input_lengths", input_lengths), _as_lengths("target_lengths", target_lengths)
    dtype = torch.promote_types(log_probs.dtype, torch.float32) if autocast_dtype(log_probs) else log_probs.dtype
    return log_probs, targets, *lengths, int(blank), reduction, bool(zero_infinity), dtype


class Ctc(Function):
    @staticmethod
    def forward(
        ctx: Any,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        blank: int,
        reduction: str,
        zero_infinity: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        ctx.save_for_backward(log_probs, targets, input_lengths, target_lengths)
        ctx.options = blank, reduction, zero_infinity
        return forward_op(log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients_for(ctx, first_derivative(backward_op, *ctx.saved_tensors, grad, *ctx.options))


forward_op.differentiate_with(Ctc.apply)
