"""`softmax(input * scale + mask)` over the visible span of each row, on the kernels of the plain softmax.

`starts` and `ends` broadcast to `[..., 1]`. With `causal`, row i of each matrix also ends after column i.
"""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.softmax.schedule import MASKED_BACKWARD, MASKED_FORWARD, MaskedProblem, capacity_for
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.masked_softmax import reference
from hpex_hidet._ops.softmax import launch_over_rows, readable_rows, small_rows, with_probabilities
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

INTEGERS = torch.int32, torch.int64
_STARTS, _ENDS = "starts (start_end)", "ends (valid_count, start_end)"  # our names and Gaudi's
_SHARES_PER_THREAD = 16  # spans make rows unequal, so the CPU's threads take shares of them as they come free


class Forward(Arguments):
    input: Tensor
    mask: Tensor | None
    starts: Tensor | None
    ends: Tensor | None
    scale: float
    causal: bool
    dtype: torch.dtype


class Backward(Arguments):
    grad: Tensor
    output: Tensor
    starts: Tensor | None
    ends: Tensor | None
    scale: float
    causal: bool
    dtype: torch.dtype


def _bounds(call: Forward | Backward) -> dict[str, Tensor]:
    return {name: bound for name, bound in ((_STARTS, call.starts), (_ENDS, call.ends)) if bound is not None}


def _new_output(input: Tensor, call: Forward | Backward) -> Tensor:
    checks.has_rows("input", input)
    if call.causal and input.dim() < 2:
        raise ValueError(f"input must have at least two axes to have a triangle, got {list(input.shape)}")
    for name, bound in _bounds(call).items():
        checks.has_dtype(name, bound, INTEGERS)
        checks.broadcasts_to(name, bound.shape, (*input.shape[:-1], 1))
        checks.is_beside(name, bound, input)
    return torch.empty_like(input, dtype=call.dtype, memory_format=torch.contiguous_format)


def _allocate(call: Forward) -> Tensor:
    if call.mask is not None:
        checks.has_dtype("mask", call.mask)
        checks.broadcasts_to("mask", call.mask.shape, call.input.shape)
        checks.is_beside("mask", call.mask, call.input)
    return _new_output(call.input, call)


def _launch(device: Device, output: Tensor, call: Forward | Backward, statistics: Tensor | None = None) -> Repeat:
    checks.fits_kernels("input", output)
    *leading, width = output.shape
    rows, spans, workers = (
        output.numel() // width,
        call.causal or bool(_bounds(call)),
        layout.cpu_workers(device, output),
    )
    if isinstance(call, Forward):
        kernel, mask, named, (inputs, layouts) = MASKED_FORWARD, call.mask, {"y": output}, readable_rows(x=call.input)
    else:
        kernel, mask, named = MASKED_BACKWARD, None, {"dx": output}
        inputs, layouts = readable_rows(grad=call.grad, y=call.output)
    mask, layouts["mask_rows"] = layout.broadcast_rows(mask, output.shape, rows)
    bounds = {}
    for name, bound in ("starts", call.starts), ("ends", call.ends):
        bounds[name], bound_rows = layout.broadcast_rows(bound, (*leading, 1), rows)
        layouts[f"{name}_layout"] = 0 if bound is None else bound.itemsize, *bound_rows
    problem = MaskedProblem(
        DTYPE_NAMES[next(iter(inputs.values())).dtype],
        DTYPE_NAMES[output.dtype],
        capacity_for(width, device.target),
        layout.aligned(device, *inputs.values(), output, mask),
        None if mask is None else DTYPE_NAMES[mask.dtype],
        spans,
    )
    shares = workers * _SHARES_PER_THREAD if spans and workers > 1 else workers
    terms = dict(mask=mask, statistics=statistics, scale=call.scale, queries=leading[-1] if call.causal else 0)
    chosen = plan(kernel, problem, device, (rows, width))
    return launch_over_rows(chosen, output, shares, **named, **inputs, **bounds, **layouts, **terms)


def _check_bounds(*arguments: Any) -> None:
    call = Forward(*arguments)
    for name, bound in _bounds(call).items():
        for column in map(int, torch.aminmax(bound)):
            if not 0 <= column <= call.input.shape[-1]:
                raise ValueError(f"{name} must be from 0 to the length of a row, {call.input.shape[-1]}, got {column}")


def _run(device: Device, y: Tensor, call: Forward, statistics: Tensor | None = None) -> Repeat | None:
    if not y.numel():
        return None
    if not (_bounds(call) and device.target.is_cpu):  # on CUDA a check would wait for the device
        return _launch(device, y, call, statistics)
    _check_bounds(*call)
    return _launch(device, y, call, statistics)._replace(recheck=_check_bounds)


def _allocate_with_statistics(call: Forward) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(call.input.dtype, torch.float32)
    return _allocate(call), call.input.new_empty((*call.input.shape[:-1], 2), dtype=dtype)


def _run_with_statistics(device: Device, outputs: tuple[Tensor, Tensor], call: Forward) -> Repeat | None:
    y, statistics = outputs
    if not y.numel():
        statistics[..., 0], statistics[..., 1] = 0, torch.finfo(statistics.dtype).min
    return _run(device, y, call, statistics)


def _allocate_backward(call: Backward) -> Tensor:
    checks.is_gradient_of(call.grad, call.output)
    return _new_output(call.output, call)


def _run_backward(device: Device, dx: Tensor, call: Backward) -> Repeat | None:
    return _launch(device, dx, call) if dx.numel() else None


def _small_call(call: Named, make: Maker) -> Named:
    small = small_rows(call, make)
    *leading, width = next(iter(small.values())).shape
    for name, low, end in ("starts", 0, width // 4 + 1), ("ends", width // 2, width + 1):
        small[name] = make.broadcast(call[name], (*leading, 1), make.integers(low, end))
    mask = {"mask": make.broadcast(call["mask"], (*leading, width))} if "mask" in call else {}
    return small | mask | {"scale": 0.75}


def _without_lowest(call: Named, results: list[Tensor], device: Device | None) -> list[Tensor]:
    """A hidden row's maximum is the dtype's lowest value, beside which no other error would show."""
    return [results[0], *(statistics.where(statistics > -1e30, 0) for statistics in results[1:])]


_FAMILY = Family(
    "masked_softmax", _small_call, comparable=_without_lowest, flags=["causal"], made_valid=with_probabilities
)

forward_op = Op("masked_softmax", Forward, _allocate, _run, reference.forward, _FAMILY)
statistics_op = Op(
    "masked_softmax_with_statistics",
    Forward,
    _allocate_with_statistics,
    _run_with_statistics,
    reference.forward_with_statistics,
    _FAMILY,
)
backward_op = Op("masked_softmax_backward", Backward, _allocate_backward, _run_backward, reference.backward, _FAMILY)


def _remember(ctx: Any, y: Tensor, call: Forward) -> None:
    ctx.save_for_backward(y, call.starts, call.ends)
    ctx.scale, ctx.causal, ctx.input_dtype = call.scale, call.causal, call.input.dtype
    ctx.mask_shape = call.mask.shape if call.mask is not None and call.mask.requires_grad else None


class _MaskedSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        _remember(ctx, y := forward_op(*arguments), Forward(*arguments))
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *unused: Tensor) -> tuple[Tensor | None, ...]:
        saved, dx, dmask = ctx.saved_tensors, None, None
        if ctx.needs_input_grad[0]:
            dx = first_derivative(backward_op, grad, *saved, ctx.scale, ctx.causal, ctx.input_dtype)
        if ctx.mask_shape is not None:  # the logits' gradient, kept wide until it is summed
            wide = torch.promote_types(grad.dtype, torch.float32)
            dmask = first_derivative(backward_op, grad, *saved, 1.0, ctx.causal, wide).sum_to_size(ctx.mask_shape)
        return gradients_for(ctx, dx, dmask)


class _MaskedSoftmaxWithStatistics(_MaskedSoftmax):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        y, statistics = statistics_op(*arguments)
        _remember(ctx, y, Forward(*arguments))
        ctx.mark_non_differentiable(statistics)
        return y, statistics


forward_op.differentiate_with(_MaskedSoftmax.apply)
statistics_op.differentiate_with(_MaskedSoftmaxWithStatistics.apply)
