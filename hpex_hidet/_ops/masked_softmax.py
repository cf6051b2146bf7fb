"""`softmax(input * scale + mask)` over the visible span of each row, on the kernels of the plain softmax.

`starts` and `ends` broadcast to `[..., 1]`. With `causal`, row i of each matrix also ends after column i.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.softmax.schedule import MASKED_BACKWARD, MASKED_FORWARD, MaskedProblem, capacity_for
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._ops.op import Launch, define, differentiate_with
from hpex_hidet._ops.softmax import launch_over_rows, small_rows
from hpex_hidet._reference import masked_softmax as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

INTEGERS = torch.int32, torch.int64
_STARTS, _ENDS = "starts (start_end)", "ends (valid_count, start_end)"  # our names and Gaudi's
_NO_ROWS = (0,) * 5
_SHARES_PER_THREAD = 16  # spans make rows unequal, so the CPU's threads take shares of them as they come free


class _Terms(NamedTuple):
    """The arguments that follow the tensors of the input's shape."""

    starts: Tensor | None
    ends: Tensor | None
    scale: float
    causal: bool
    dtype: torch.dtype

    @property
    def bounds(self) -> dict[str, Tensor]:
        return {name: bound for name, bound in ((_STARTS, self.starts), (_ENDS, self.ends)) if bound is not None}


def _new_output(input: Tensor, terms: _Terms) -> Tensor:
    checks.has_rows("input", input)
    if terms.causal and input.dim() < 2:
        raise ValueError(f"input must have at least two axes to have a triangle, got {list(input.shape)}")
    for name, bound in terms.bounds.items():
        checks.has_dtype(name, bound, INTEGERS)
        checks.broadcasts_to(name, bound.shape, (*input.shape[:-1], 1))
        checks.is_beside(name, bound, input)
    return torch.empty_like(input, dtype=terms.dtype, memory_format=torch.contiguous_format)


def _allocate(input: Tensor, mask: Tensor | None, *terms: Any) -> Tensor:
    if mask is not None:
        checks.has_dtype("mask", mask)
        checks.broadcasts_to("mask", mask.shape, input.shape)
        checks.is_beside("mask", mask, input)
    return _new_output(input, _Terms(*terms))


def broadcast_rows(tensor: Tensor | None, shape: tuple[int, ...], rows: int) -> tuple[Tensor | None, tuple[int, ...]]:
    """As `layout.as_rows`, for a tensor that broadcasts to the shape."""
    if tensor is None:
        return None, _NO_ROWS
    if tensor.shape[-1:] != shape[-1:]:
        tensor = tensor.expand(*tensor.shape[:-1], shape[-1])
    tensor = layout.with_dense_rows(tensor)
    readable, strides = layout.as_rows(expanded := tensor.expand(shape), rows, shape[-1])
    return tensor if readable is expanded else readable, strides


def _launch(
    kernel: Any,
    device: Device,
    output: Tensor,
    inputs: tuple[Tensor, ...],
    terms: _Terms,
    mask: Tensor | None = None,
    statistics: Tensor | None = None,
) -> Launch | None:
    if not (size := output.numel()):
        return None
    checks.fits_kernels("input", output)
    *leading, width = output.shape
    rows, spans, workers = size // width, terms.causal or bool(terms.bounds), layout.cpu_workers(device, output)
    readable, strides = zip(*(layout.as_rows(tensor, rows, width) for tensor in inputs), strict=True)
    scalars: list[float] = [*sum(strides, ()), terms.scale, leading[-1] if terms.causal else 0]
    bounds = [broadcast_rows(bound, (*leading, 1), rows) for bound in (terms.starts, terms.ends)]
    for bound, bound_rows in bounds:
        scalars += [0 if bound is None else bound.itemsize, *bound_rows]
    mask, mask_rows = broadcast_rows(mask, output.shape, rows)
    problem = MaskedProblem(
        DTYPE_NAMES[inputs[0].dtype],
        DTYPE_NAMES[output.dtype],
        capacity_for(width, device.target),
        layout.aligned(device, *readable, output, mask),
        None if mask is None else DTYPE_NAMES[mask.dtype],
        spans,
    )
    tensors = *readable, output, *(bound for bound, _ in bounds), mask, statistics
    shares = workers * _SHARES_PER_THREAD if spans and workers > 1 else workers
    chosen = plan(kernel, problem, device, (rows, width))
    return launch_over_rows(chosen, output, tensors, [*scalars, *mask_rows], shares)


def _check_bounds(input: Tensor, mask: Tensor | None, starts: Tensor | None, ends: Tensor | None) -> None:
    for name, bound in (_STARTS, starts), (_ENDS, ends):
        for column in () if bound is None else map(int, torch.aminmax(bound)):
            if not 0 <= column <= input.shape[-1]:
                raise ValueError(f"{name} must be from 0 to the length of a row, {input.shape[-1]}, got {column}")


def _run(
    device: Device, y: Tensor, input: Tensor, mask: Tensor | None, *rest: Any, statistics: Tensor | None = None
) -> Launch | None:
    terms = _Terms(*rest)
    launch = _launch(MASKED_FORWARD, device, y, (input,), terms, mask, statistics)
    if launch and terms.bounds and device.target.is_cpu:  # on CUDA a check would wait for the device
        _check_bounds(input, mask, terms.starts, terms.ends)
        return launch._replace(recheck=_check_bounds)
    return launch


def _allocate_with_statistics(input: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(input.dtype, torch.float32)
    return _allocate(input, *rest), input.new_empty((*input.shape[:-1], 2), dtype=dtype)


def _run_with_statistics(device: Device, outputs: tuple[Tensor, Tensor], *arguments: Any) -> Launch | None:
    y, statistics = outputs
    if not y.numel():
        statistics[..., 0], statistics[..., 1] = 0, torch.finfo(statistics.dtype).min
    return _run(device, y, *arguments, statistics=statistics)


def _allocate_backward(grad: Tensor, output: Tensor, *terms: Any) -> Tensor:
    checks.has_dtype("grad", grad, (output.dtype,))
    checks.has_shape("grad", grad, output.shape)
    checks.is_beside("grad", grad, output)
    return _new_output(output, _Terms(*terms))


def _run_backward(device: Device, dx: Tensor, grad: Tensor, output: Tensor, *terms: Any) -> Launch | None:
    return _launch(MASKED_BACKWARD, device, dx, (grad, output), _Terms(*terms))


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


_FAMILY = Family("masked_softmax", _small_call, comparable=_without_lowest)

_TERMS = "Tensor? starts, Tensor? ends, float scale, bool causal, ScalarType dtype"
forward_op = define(
    f"masked_softmax(Tensor input, Tensor? mask, {_TERMS}) -> Tensor", _allocate, _run, reference.forward, _FAMILY
)
statistics_op = define(
    f"masked_softmax_with_statistics(Tensor input, Tensor? mask, {_TERMS}) -> (Tensor, Tensor)",
    _allocate_with_statistics,
    _run_with_statistics,
    reference.forward_with_statistics,
    _FAMILY,
)
backward_op = define(
    f"masked_softmax_backward(Tensor grad, Tensor output, {_TERMS}) -> Tensor",
    _allocate_backward,
    _run_backward,
    reference.backward,
    _FAMILY,
)


def _remember(ctx: Any, y: Tensor, input: Tensor, mask: Tensor | None, terms: _Terms) -> None:
    ctx.save_for_backward(y, terms.starts, terms.ends)
    ctx.scale, ctx.causal, ctx.input_dtype = terms.scale, terms.causal, input.dtype
    ctx.mask_shape = mask.shape if mask is not None and mask.requires_grad else None


class _MaskedSoftmax(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, mask: Tensor | None, *terms: Any) -> Any:
        y = forward_op(input, mask, *terms)
        _remember(ctx, y, input, mask, _Terms(*terms))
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
    def forward(ctx: Any, input: Tensor, mask: Tensor | None, *terms: Any) -> Any:
        y, statistics = statistics_op(input, mask, *terms)
        _remember(ctx, y, input, mask, _Terms(*terms))
        ctx.mark_non_differentiable(statistics)
        return y, statistics


differentiate_with(_MaskedSoftmax.apply, forward_op)
differentiate_with(_MaskedSoftmaxWithStatistics.apply, statistics_op)
