"""Rotary position embedding.

Without position ids, the tables broadcast against the input. With them the tables are `[positions, rotary]`, and
the ids broadcast against the input's leading axes. `rotary` is less than the input's width only for `cached`.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import access_lanes
from _hpex_kernels.rope.schedule import ROTATE, Pairing, Problem
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.rope import reference
from hpex_hidet._ops.rope.small_calls import ROPE
from hpex_hidet._ops.rope.tables import tables_op
from hpex_hidet._ops.rope.validation import check_operands
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

Geometry = tuple[tuple[int, ...], tuple[int, ...]]
"""A tensor's shape and strides."""


class Rotation(Arguments):
    p: Tensor
    cos: Tensor
    sin: Tensor
    position_ids: Tensor | None
    pairing: Pairing
    backward: bool
    dtype: torch.dtype


def _allocate(call: Rotation) -> Tensor:
    p, cos, sin, ids, pairing, _, dtype = call
    check_operands(p, cos, sin, ids, pairing)
    # The result keeps p's order of axes, so that both are walked through in the order of memory.
    y = torch.empty_like(p, dtype=dtype)
    return y if y.stride(-1) == 1 else p.new_empty(p.shape, dtype=dtype)


@functools.lru_cache(maxsize=1024)
def _fold(result: Geometry, *operands: Geometry) -> tuple[layout.Axes, ...] | None:
    """Folds the leading axes in the order that makes the result dense. An operand has stride 0 where it broadcasts."""
    shape, result_strides = result
    order = sorted(range(-len(shape), -1), key=lambda axis: -result_strides[axis])
    strides = [
        tuple(steps[axis] if len(sizes) >= -axis and sizes[axis] > 1 else 0 for axis in order)
        for sizes, steps in operands
    ]
    return layout.fold_axes(tuple(shape[axis] for axis in order), *strides)


def _walk(y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None) -> tuple[layout.Axes, ...] | None:
    """The kernel's sizes, and the strides of x, cos, sin and the ids. None if they need more than three axes."""
    result, source, unused = (y.shape, y.stride()), (x.shape, x.stride()), ((), ())
    if ids is None:
        return _fold(result, source, (cos.shape, cos.stride()), (sin.shape, sin.stride()), unused)
    if not (folded := _fold(result, source, ((*ids.shape, 1), (*ids.stride(), 0)))):
        return None
    sizes, x_strides, id_strides = folded
    return sizes, x_strides, (cos.stride(0), 0, 0), (sin.stride(0), 0, 0), id_strides


def _check_positions(ids: Tensor, positions: int) -> None:
    for position in map(int, torch.aminmax(ids)):
        if not 0 <= position < positions:
            raise IndexError(f"position_ids must be rows of cos and sin, from 0 to {positions - 1}, got {position}")


def _run(device: Device, y: Tensor, call: Rotation) -> Repeat | None:
    p, cos, sin, ids, pairing, backward, dtype = call
    if not y.numel():
        return None
    checks.fits_kernels("p", p)
    if ids is not None:
        ids = ids.long()
        if device.target.is_cpu:  # on a GPU this would wait for the device
            _check_positions(ids, len(cos))
    x, cos, sin = layout.with_dense_rows(p), layout.with_dense_rows(cos), layout.with_dense_rows(sin)
    if (walk := _walk(y, x, cos, sin, ids)) is None:
        x, cos, sin, ids = _laid_out_like(y, x, cos, sin, ids)
        walk = _walk(y, x, cos, sin, ids)
        assert walk

    dtypes = DTYPE_NAMES[x.dtype], DTYPE_NAMES[cos.dtype], DTYPE_NAMES[sin.dtype], DTYPE_NAMES[dtype]
    rotary = cos.shape[-1]
    aligned = layout.aligned(device, x, cos, sin, y) and rotary // 2 % access_lanes(*dtypes) == 0
    problem = Problem(*dtypes, y.shape[-1], rotary, pairing, ids is not None, backward, aligned)
    (inner, middle, outer), x_strides, cos_strides, sin_strides, id_strides = walk
    launch = plan(ROTATE, problem, device, (inner, middle, outer)).launch(
        **dict(x=x, cos=cos, sin=sin, ids=ids, y=y, inner=inner, middle=middle, outer=outer),
        **dict(x_strides=x_strides, cos_strides=cos_strides, sin_strides=sin_strides, id_strides=id_strides),
        positions=cos.shape[0],
        workers=layout.cpu_workers(device, y),
    )
    return Repeat(launch) if ids is None else None  # no shortcut may skip the check of their values


def _laid_out_like(
    y: Tensor, x: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Copies whose leading axes all fold into one."""
    order = [*sorted(range(y.dim() - 1), key=lambda axis: -y.stride()[axis]), y.dim() - 1]

    def copy(tensor: Tensor) -> Tensor:
        shape = (*y.shape[:-1], tensor.shape[-1])
        return torch.empty_permuted(shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)

    return (copy(x), copy(cos), copy(sin), None) if ids is None else (copy(x), cos, sin, copy(ids[..., None])[..., 0])


rotate_op = Op("rope", Rotation, _allocate, _run, reference.rotate, ROPE)


class Rope(Function):
    @staticmethod
    def forward(
        ctx: Any,
        p: Tensor,
        cos: Tensor,
        sin: Tensor,
        ids: Tensor | None,
        pairing: Pairing,
        backward: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        # Only the tables' gradients read p, which otherwise may be freed or changed.
        ctx.save_for_backward(p if any(ctx.needs_input_grad[1:3]) else None, cos, sin, ids)
        ctx.pairing, ctx.is_reversed, ctx.input_dtype = pairing, backward, p.dtype
        return rotate_op(p, cos, sin, ids, pairing, backward, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients_for(ctx, *gradients(ctx, grad))


def gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Of the p, cos and sin that `Rope.forward` got. A cache's is that of cos."""
    (p, cos, sin, ids), dp = ctx.saved_tensors, None
    if ctx.needs_input_grad[0]:
        dp = first_derivative(rotate_op, grad, cos, sin, ids, ctx.pairing, not ctx.is_reversed, ctx.input_dtype)
    if p is None:
        return dp, None, None
    factors = (p, grad) if ctx.is_reversed else (grad, p)  # the transposed rotation swaps their parts
    dcos, dsin = first_derivative(tables_op, *factors, torch.broadcast_tensors(cos, sin)[0], ids, ctx.pairing)
    dsin = None if ctx.pairing == "cached" else dsin.sum_to_size(sin.shape).to(sin.dtype)
    return dp, dcos.sum_to_size(cos.shape).to(cos.dtype), dsin


rotate_op.differentiate_with(Rope.apply)
