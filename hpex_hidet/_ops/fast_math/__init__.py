"""exp, sqrt and rsqrt of each element. The result keeps its input's order of axes."""

import functools
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from _hpex_kernels.fast_math.schedule import FAST_MATH, Name, Problem
from _hpex_kernels.kernel import access_lanes
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.fast_math import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

_SMALL_CALL = 10_000  # elements


class Forward(Arguments):
    input: Tensor
    function: Name
    dtype: torch.dtype


class Backward(Arguments):
    output: Tensor
    grad: Tensor
    function: Name
    dtype: torch.dtype


def _allocate(call: Forward) -> Tensor:
    checks.has_dtype("self", call.input)
    if call.function not in get_args(Name):
        raise ValueError(f"function must be one of {get_args(Name)}, got {call.function!r}")
    return torch.empty_like(call.input, dtype=call.dtype)


def _allocate_backward(call: Backward) -> Tensor:
    checks.is_gradient_of(call.grad, call.output)
    return _allocate(Forward(call.output, call.function, call.dtype))


@functools.lru_cache(maxsize=1024)
def _fold(shape: Sequence[int], result: Sequence[int], *inputs: Sequence[int]) -> tuple[layout.Axes, ...] | None:
    """Three sizes in the order of the result's memory, and each input's strides. None unless its rows are dense."""
    order = sorted(range(len(shape)), key=lambda axis: -result[axis])
    folded = layout.fold_axes(*(tuple(values[axis] for axis in order) for values in (shape, *inputs)))
    return folded if folded and all(folded[0][0] == 1 or strides[0] == 1 for strides in folded[1:]) else None


def _launch(device: Device, y: Tensor, inputs: Sequence[Tensor], function: Name) -> Repeat | None:
    if not y.numel():
        return None
    folded = _fold(y.shape, y.stride(), *map(Tensor.stride, inputs))
    if not folded or folded[0][1] * folded[0][2] > checks.MAX_EXTENT:
        inputs = [x if x.stride() == y.stride() else torch.empty_like(y, dtype=x.dtype).copy_(x) for x in inputs]
        folded = _fold(y.shape, y.stride(), *map(Tensor.stride, inputs))
        assert folded
    (width, middle, outer), *strides = folded
    dtypes = DTYPE_NAMES[inputs[0].dtype], DTYPE_NAMES[y.dtype]
    row_steps = [step for own in strides for step in own[1:]] + ([width] if middle > 1 else [])
    aligned = device.target.is_cpu or (
        not any(x.data_ptr() % 16 for x in inputs) and not any(step % access_lanes(*dtypes) for step in row_steps)
    )
    chosen = plan(FAST_MATH, Problem(function, *dtypes, len(inputs) == 2, aligned), device, (y.numel(),))
    launch = chosen.launch(
        **dict(x=inputs[0], grad=inputs[1] if len(inputs) == 2 else None, y=y, width=width, middle=middle, outer=outer),
        x_strides=strides[0],
        grad_strides=strides[-1],
        workers=layout.cpu_workers(device, y),
    )
    return Repeat(launch)


def _run(device: Device, y: Tensor, call: Forward) -> Repeat | None:
    return _launch(device, y, (call.input,), call.function)


def _run_backward(device: Device, dx: Tensor, call: Backward) -> Repeat | None:
    return _launch(device, dx, (call.output, call.grad), call.function)


def _small_call(call: Named, make: Maker) -> Named:
    tensors = {name: call[name] for name in ("input", "output", "grad") if name in call}
    real = next(iter(tensors.values())).shape
    shape = [
        make.width(size, round(_SMALL_CALL ** (1 / len(real)))) if len(real) < 4 else make.capped(size, 4)
        for size in real
    ]
    return {name: make.tensor(tensor, shape, make.between(0.25, 4)) for name, tensor in tensors.items()}


_FAMILY = Family("fast_math", _small_call)

forward_op = Op("fast_math", Forward, _allocate, _run, reference.forward, _FAMILY)
backward_op = Op("fast_math_backward", Backward, _allocate_backward, _run_backward, reference.backward, _FAMILY)


class FastMath(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, function: Name, dtype: torch.dtype) -> Tensor:
        output = forward_op(input, function, dtype)
        ctx.save_for_backward(output)
        ctx.reverse = function, input.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients_for(ctx, first_derivative(backward_op, ctx.saved_tensors[0], grad, *ctx.reverse))


forward_op.differentiate_with(FastMath.apply)
