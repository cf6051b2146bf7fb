"""Activations, alone or as gates. `activate` and `activate_halves` are the ways in, and both are differentiable."""

import functools
from collections.abc import Sequence
from typing import Any, get_args

import torch
from torch import Tensor

from _hpex_kernels.activation.schedule import ACTIVATION, Kind, Problem
from _hpex_kernels.kernel import access_lanes
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.activation import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

KINDS: tuple[Kind, ...] = get_args(Kind)

_SMALL_CALL = 10_000  # elements


class Forward(Arguments):
    input: Tensor
    up: Tensor | None
    kind: Kind
    halves: bool
    """Whether each row of the input is the gate and then `up`."""


class Backward(Arguments):
    input: Tensor
    up: Tensor | None
    grad: Tensor
    kind: Kind
    halves: bool


def _result_shape(call: Forward | Backward) -> tuple[int, ...]:
    shape = call.input.shape
    return (*shape[:-1], shape[-1] // 2) if call.halves else shape


def _check(call: Forward | Backward) -> None:
    input, up = call.input, call.up
    checks.has_dtype("input" if up is None else "gate", input)
    if call.kind not in KINDS:
        raise ValueError(f"kind must be one of {KINDS}, got {call.kind!r}")
    if call.halves and (up is not None or not input.dim() or input.shape[-1] % 2):
        raise ValueError(f"input must hold gate and up as the halves of its last axis, got {list(input.shape)}")
    if up is not None:
        checks.has_dtype("up", up, (input.dtype,))
        checks.has_shape("up", up, input.shape)
        checks.is_beside("up", up, input)


def _allocate(call: Forward) -> Tensor:
    _check(call)
    return call.input.new_empty(_result_shape(call)) if call.halves else torch.empty_like(call.input)


def _allocate_backward(call: Backward) -> tuple[Tensor, Tensor]:
    _check(call)
    checks.has_dtype("grad", call.grad, (call.input.dtype,))
    checks.has_shape("grad", call.grad, _result_shape(call))
    checks.is_beside("grad", call.grad, call.input)
    dx = call.input.new_empty(call.input.shape) if call.halves else torch.empty_like(call.input)
    return dx, dx.new_empty(0) if call.up is None else torch.empty_like(dx)


@functools.lru_cache(maxsize=1024)
def _fold(shape: Sequence[int], *strides: Sequence[int]) -> Sequence[layout.Axes] | None:
    """Three sizes in the order of the first tensor's memory, and each tensor's strides. None unless rows are dense."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[0][axis])
    folded = layout.fold_axes(*(tuple(values[axis] for axis in order) for values in (shape, *strides)))
    if not folded or folded[0][1] * folded[0][2] > checks.MAX_EXTENT:
        return None
    if folded[0][0] == 1 or all(steps[0] == 1 for steps in folded[1:]):
        return folded
    has_single_columns = shape[-1] == 1 and folded[0][2] == 1 and folded[0][0] * folded[0][1] <= checks.MAX_EXTENT
    return [(1, inner, middle) for inner, middle, _ in folded] if has_single_columns else None


def _launch(device: Device, y: Tensor, dup: Tensor | None, call: Forward | Backward) -> Repeat | None:
    if not y.numel():
        return None
    if call.halves:
        checks.fits_kernels("input", call.input)
    inputs = {"x": call.input, "up": call.up, "grad": call.grad if isinstance(call, Backward) else None}
    given, shape = {name: x for name, x in inputs.items() if x is not None}, _result_shape(call)
    if not (folded := _fold(shape, y.stride(), *map(Tensor.stride, given.values()))):
        given = {name: x.contiguous() if call.halves else _laid_out_as(y, x) for name, x in given.items()}
        folded = _fold(shape, y.stride(), *map(Tensor.stride, given.values()))
        assert folded
    (width, middle, outer), _, *strides = folded
    dtype, half = checks.DTYPE_NAMES[y.dtype], shape[-1] * given["x"].stride(-1) if call.halves else 0
    steps = [width, half, *(step for own in strides for step in own[1:])]
    aligned = device.target.is_cpu or not (
        any(x.data_ptr() % 16 for x in given.values()) or any(step % access_lanes(dtype) for step in steps)
    )
    up: Any = "half" if call.halves else "none" if call.up is None else "apart"
    chosen = plan(ACTIVATION, Problem(call.kind, dtype, up, "grad" in given, aligned), device, (y.numel(),))
    strides_of = dict.fromkeys(inputs, (0, 0, 0)) | dict(zip(given, strides, strict=True))
    launch = chosen.launch(
        **(inputs | given),
        **{f"{name}_strides": own for name, own in strides_of.items()},
        **dict(y=y, dup=dup, width=width, middle=middle, outer=outer, half=half, workers=layout.cpu_workers(device, y)),
    )
    return Repeat(launch)


def _laid_out_as(model: Tensor, tensor: Tensor) -> Tensor:
    return tensor if tensor.stride() == model.stride() else torch.empty_like(model).copy_(tensor)


def _run(device: Device, y: Tensor, call: Forward) -> Repeat | None:
    return _launch(device, y, None, call)


def _run_backward(device: Device, outputs: tuple[Tensor, Tensor], call: Backward) -> Repeat | None:
    dx, dup = outputs
    return _launch(device, dx, None if call.up is None else dup, call)


def _small_call(call: Named, make: Maker) -> Named:
    real, parts = call["input"].shape, 2 if call["halves"] else 1
    sizes = [*real[:-1], *(size // parts for size in real[-1:])]
    shape = [
        make.width(size, round(_SMALL_CALL ** (1 / len(real)))) if len(real) < 4 else make.capped(size, 4)
        for size in sizes
    ]
    small = {name: make.tensor(call[name], shape) for name in ("up", "grad") if name in call}
    return small | {"input": make.tensor(call["input"], [*shape[:-1], *(size * parts for size in shape[-1:])])}


_FAMILY = Family("activation", _small_call, label=lambda call: call["kind"], flags=["halves"])

forward_op = Op("activation", Forward, _allocate, _run, reference.forward, _FAMILY)
backward_op = Op("activation_backward", Backward, _allocate_backward, _run_backward, reference.backward, _FAMILY)


class _Activation(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, up: Tensor | None, kind: Kind, halves: bool) -> Tensor:
        output = forward_op(input, up, kind, halves)
        # A plain ReLU's result tells as much as its input, and the next layer keeps it anyway.
        ctx.save_for_backward(output if kind == "relu" and up is None and not halves else input, up)
        ctx.settings = kind, halves
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, up = ctx.saved_tensors
        dx, dup = first_derivative(backward_op, input, up, grad, *ctx.settings)
        return gradients_for(ctx, dx, None if up is None else dup)


forward_op.differentiate_with(_Activation.apply)


def activate(x: Tensor, up: Tensor | None, kind: Kind) -> Tensor:
    """`kind(x) * up`, or `kind(x)` if `up` is None. The two have one shape, and unequal dtypes are promoted."""
    if up is not None and up.dtype is not x.dtype:
        checks.has_dtype("gate", x)
        checks.has_dtype("up", up)
        dtype = torch.promote_types(x.dtype, up.dtype)
        x, up = x.to(dtype), up.to(dtype)
    return forward_op(x, up, kind, False)


def activate_halves(both: Tensor, kind: Kind) -> Tensor:
    """`activate(*both.chunk(2, -1), kind)`, whose backward pass writes the gradient of `both` as one tensor."""
    return forward_op(both, None, kind, True)
