"""Picking features of equal width from each sample: `[batch, features, width]` to `[batch, picks, width]`."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import access_lanes
from _hpex_kernels.sparse.schedule import FEATURES, FEATURES_BACKWARD, Features, Gradient
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments, Size
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.sparse import reference, small_calls
from hpex_hidet._ops.sparse.common import INDEX_NAMES, INDICES, fits, is_vector, links_in_order, scratch
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

_FEW_PICKS = 128  # Python checks so many sooner than torch can start


class Forward(Arguments):
    input: Tensor
    indices: Tensor


class Backward(Arguments):
    grad: Tensor
    indices: Tensor
    features: Size


def _new_like(input: Tensor, indices: Tensor, features: int) -> Tensor:
    checks.has_dtype("input", input, (*checks.FLOATS, *INDICES))
    is_vector("indices", indices, input)
    batch, given, width = input.shape
    for count in (given, features, batch * given, batch * features):
        fits("input and the result", count, "features")
    fits("a feature", width)
    return input.new_empty((batch, features, width))


def _allocate(call: Forward) -> Tensor:
    return _new_like(call.input, call.indices, call.indices.numel())


def _with_dense_samples(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() or tensor[0].is_contiguous() else tensor.contiguous()


def _moves_vectors(device: Device, *tensors: Tensor) -> bool:
    return not device.target.is_cpu and layout.aligned(device, *tensors)


def gathering(device: Device, y: Tensor, x: Tensor, indices: Tensor) -> tuple[Plan[Any], dict[str, int]]:
    """The plan and its scalars. `x` has dense samples, or is just one. On the CPU, the indices must be in range."""
    batch, picks, width = (1, *y.shape)[-3:]
    unit = 16 // x.itemsize if _moves_vectors(device, x, y) else 1
    chosen = plan(FEATURES, Features(INDEX_NAMES[indices.dtype], unit * x.itemsize), device, (batch * picks, width))
    sizes = dict(batch=batch, rows=x.shape[-2], picks=picks, width=width // unit, stride=x.stride(0) // unit)
    return chosen, sizes


def _check_picks(indices: Tensor, features: int) -> None:
    picks = indices.tolist() if indices.numel() <= _FEW_PICKS else [*map(int, torch.aminmax(indices))]
    if picks and not 0 <= min(picks) <= max(picks) < features:
        reference.check_picks("indices", indices, features)


def _check_values(input: Tensor, indices: Tensor) -> None:
    _check_picks(indices, input.shape[1])


def _run(device: Device, y: Tensor, call: Forward) -> Repeat | None:
    check = _check_values if device.target.is_cpu else None  # on a GPU it would wait for the device
    if check:
        check(*call)
    if not y.numel():
        return None
    x = _with_dense_samples(call.input)
    chosen, sizes = gathering(device, y, x, call.indices)
    return Repeat(chosen.launch(permute=call.indices.contiguous(), x=x, y=y, **sizes), recheck=check)


def _allocate_backward(call: Backward) -> Tensor:
    checks.has_dtype("grad", call.grad)
    checks.has_shape("indices", call.indices, call.grad.shape[1:2])
    return _new_like(*call)


def _run_backward(device: Device, dx: Tensor, call: Backward) -> None:
    grad, indices, features = call
    if not dx.numel():
        return
    if device.target.is_cpu:
        _check_picks(indices, features)
    grad, (batch, picks, width), dtype = _with_dense_samples(grad), grad.shape, DTYPE_NAMES[grad.dtype]
    lanes = access_lanes(dtype) if _moves_vectors(device, grad, dx) else 1
    problem = Gradient(INDEX_NAMES[indices.dtype], dtype, lanes)
    plan(FEATURES_BACKWARD, problem, device, (batch * features, width)).launch(
        **dict(permute=indices.contiguous(), grad=grad, result=dx),
        **dict(latest=scratch(dx, features), earlier=scratch(dx, picks), in_order=links_in_order()),
        **dict(batch=batch, rows=features, picks=picks, width=width // lanes, stride=grad.stride(0) // lanes),
    )


forward_op = Op("permute_features", Forward, _allocate, _run, reference.permute_features, small_calls.FEATURES)
backward_op = Op(
    "permute_features_backward",
    Backward,
    _allocate_backward,
    _run_backward,
    reference.permute_features_backward,
    small_calls.FEATURES,
)


class PermuteFeatures(Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.features = input.shape[1]
        return forward_op(input, indices)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients_for(ctx, first_derivative(backward_op, grad, ctx.saved_tensors[0], ctx.features))


forward_op.differentiate_with(PermuteFeatures.apply)
