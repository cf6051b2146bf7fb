"""The ops on rows of logits: the loss, its gradient, and both at once in the logits' place."""

import math
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.cross_entropy.schedule import KERNELS, STATISTICS, Passes, Problem, capacity_for
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.faults import RaisingPlan
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.cross_entropy import reference, validation
from hpex_hidet._ops.cross_entropy.arguments import Backward, Forward, InPlace, OverRows, wide
from hpex_hidet._ops.cross_entropy.small_calls import CROSS_ENTROPY
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

Results = tuple[Tensor, Tensor, Tensor]
"""The loss, the rows' statistics, and what a mean divides by."""

_TASKS_A_THREAD = 8  # so that a thread whose rows are ignored takes others
_ABSENT = dict.fromkeys(["labels", "probabilities", "loss", "grad", "dx", "dtarget", "fault"])


def _check(call: OverRows) -> None:
    checks.has_rows("input", call.input)
    validation.check_loss(call, call.input.shape, call.input.dtype)


def _loss_shape(call: OverRows) -> tuple[int, ...]:
    return call.input.shape[:-1] if call.reduction == "none" else ()


def _new_results(call: Forward | InPlace, dtype: torch.dtype) -> Results:
    input, sums = call.input, wide(call.input.dtype)
    statistics = input.new_empty((STATISTICS, *input.shape[:-1]), dtype=sums)
    return input.new_empty(_loss_shape(call), dtype=dtype), statistics, input.new_empty((), dtype=sums)


def _launch(passes: Passes, device: Device, call: OverRows, **tensors: Tensor | None) -> Repeat:
    checks.fits_kernels("input", call.input)
    rows, width, ignore_index = math.prod(call.input.shape[:-1]), call.input.shape[-1], call.ignore_index
    x, x_rows = layout.as_rows(call.input, rows, width)
    weight = None if call.weight is None else call.weight.contiguous()
    named: dict[str, Any] = _ABSENT | tensors | {"x": x, "x_rows": x_rows, "target_rows": layout.NO_ROWS}
    if has_labels := not call.target.is_floating_point():
        named["labels"] = call.target.contiguous()
    else:
        named["probabilities"], named["target_rows"] = layout.as_rows(call.target, rows, width)

    smooths_labels = has_labels and call.label_smoothing > 0
    in_bulk = x, named["probabilities"], weight if smooths_labels or not has_labels else None, named["dx"]
    problem = Problem(
        passes,
        DTYPE_NAMES[x.dtype],
        "float32" if named["loss"] is None else DTYPE_NAMES[named["loss"].dtype],
        None if has_labels else DTYPE_NAMES[call.target.dtype],
        smooths_labels,
        call.softcap is not None,
        capacity_for(width, device.target),
        layout.aligned(device, *in_bulk, named["dtarget"]),
    )
    chosen, threads = plan(KERNELS[passes], problem, device, (rows, width)), layout.cpu_workers(device, x)
    if device.target.is_cpu and has_labels:
        chosen = RaisingPlan(chosen, lambda x, labels, *_: validation.check_labels(labels, width, ignore_index))
    launch = chosen.launch(
        **named,
        weight=weight,
        rows=rows,
        width=width,
        workers=1 if threads == 1 else min(threads * _TASKS_A_THREAD, rows),
        grad_stride=int(named["grad"] is not None and named["grad"].dim() > 0),
        ignore_index=ignore_index,
        reduction=validation.REDUCTIONS[call.reduction],
        weighted=weight is not None,
        wants_dtarget=named["dtarget"] is not None,
        confidence=1 - call.label_smoothing,
        even=call.label_smoothing / max(width, 1),
        squashing=(call.scale, call.softcap or 1.0),
    )
    return Repeat(launch)


def _measure(passes: Passes, device: Device, results: Results, call: OverRows, grad: Tensor | None) -> Repeat | None:
    loss, statistics, divisor = results
    if statistics.numel():
        return _launch(passes, device, call, loss=loss, statistics=statistics, divisor=divisor, grad=grad)
    loss.fill_(math.nan if call.reduction == "mean" else 0.0)
    divisor.zero_()
    return None


def _allocate(call: Forward) -> Results:
    _check(call)
    checks.is_dtype("dtype", call.dtype, checks.FLOATS)
    return _new_results(call, call.dtype)


def _run(device: Device, results: Results, call: Forward) -> Repeat | None:
    return _measure("forward", device, results, call, None)


def _allocate_in_place(call: InPlace) -> Results:
    _check(call)
    input = call.input
    if not input.is_contiguous():
        raise ValueError(f"input changes in place, so it must be contiguous; got strides {input.stride()}")
    validation.check_numbers("grad", call.grad, input.shape[:-1] if call.grad.dim() else (), input, input.dtype)
    return _new_results(call, wide(input.dtype))


def _run_in_place(device: Device, results: Results, call: InPlace) -> Repeat | None:
    return _measure("in_place", device, results, call, call.grad.contiguous())


def _allocate_backward(call: Backward) -> tuple[Tensor, Tensor]:
    _check(call)
    input = call.input
    for name, shape in {
        "statistics": (STATISTICS, *input.shape[:-1]),
        "divisor": (),
        "grad": _loss_shape(call),
    }.items():
        validation.check_numbers(name, getattr(call, name), shape, input, input.dtype)
    if call.wants_dtarget:
        checks.has_dtype("target", call.target)
    return input.new_empty(input.shape), call.target.new_empty(input.shape if call.wants_dtarget else 0)


def _run_backward(device: Device, gradients: tuple[Tensor, Tensor], call: Backward) -> Repeat | None:
    dx, dtarget = gradients
    if not dx.numel():
        return None
    saved = {name: getattr(call, name).contiguous() for name in ("statistics", "divisor", "grad")}
    return _launch("backward", device, call, **saved, dx=dx, dtarget=dtarget if call.wants_dtarget else None)


def _forward_in_torch(call: Forward) -> Results:
    validation.check_labels(call.target, call.input.shape[-1], call.ignore_index)
    return reference.forward(*call)


forward_op = Op("cross_entropy", Forward, _allocate, _run, reference.forward, CROSS_ENTROPY, _forward_in_torch)
backward_op = Op(
    "cross_entropy_backward", Backward, _allocate_backward, _run_backward, reference.backward, CROSS_ENTROPY
)
in_place_op = Op(
    "cross_entropy_in_place", InPlace, _allocate_in_place, _run_in_place, reference.in_place, CROSS_ENTROPY
)


class CrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, target: Tensor, weight: Tensor | None, *options: Any) -> Results:
        _, statistics, divisor = results = forward_op(input, target, weight, *options)
        ctx.save_for_backward(input, target, weight, statistics, divisor)
        ctx.mark_non_differentiable(statistics, divisor)
        ctx.set_materialize_grads(False)
        ctx.settings = options[:-1]
        return results

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return gradients_for(ctx)
        input, *saved = ctx.saved_tensors
        wants_dtarget, grad = ctx.needs_input_grad[1], grad.to(wide(input.dtype))
        dx, dtarget = first_derivative(backward_op, input, *saved, grad, *ctx.settings, wants_dtarget)
        return gradients_for(ctx, dx, dtarget if wants_dtarget else None)


forward_op.differentiate_with(CrossEntropy.apply)
