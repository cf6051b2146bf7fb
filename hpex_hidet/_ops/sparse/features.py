"""Picking features of equal width from each sample: `[batch, features, width]` to `[batch, picks, width]`."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import access_lanes
from _hpex_kernels.sparse.schedule import FEATURES, FEATURES_BACKWARD, Features, Gradient
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.op import Launch, define, differentiate_with
from hpex_hidet._ops.sparse import small_calls
from hpex_hidet._ops.sparse.common import INDEX_NAMES, INDICES, fits, is_vector, links_in_order, scratch
from hpex_hidet._reference import sparse as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

_FEW_PICKS = 128  # Python checks so many sooner than torch can start


def _new_like(input: Tensor, indices: Tensor, features: int) -> Tensor:
    checks.has_dtype("input", input, (*checks.FLOATS, *INDICES))
    is_vector("indices", indices, input)
    batch, given, width = input.shape
    for count in (given, features, batch * given, batch * features):
        fits("input and the result", count, "features")
    fits("a feature", width)
    return input.new_empty((batch, features, width))


def _allocate(input: Tensor, indices: Tensor) -> Tensor:
    return _new_like(input, indices, indices.numel())


def _with_dense_samples(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_contiguous() or tensor[0].is_contiguous() else tensor.contiguous()


def _moves_vectors(device: Device, *tensors: Tensor) -> bool:
    return not device.target.is_cpu and layout.aligned(device, *tensors)


def gather(device: Device, y: Tensor, x: Tensor, indices: Tensor) -> Launch:
    """`x` has dense samples, or is just one. On the CPU, the indices must be in range."""
    batch, picks, width = (1, *y.shape)[-3:]
    unit = 16 // x.itemsize if _moves_vectors(device, x, y) else 1
    chosen = plan(FEATURES, Features(INDEX_NAMES[indices.dtype], unit * x.itemsize), device, (batch * picks, width))
    return Launch(chosen, (indices.contiguous(), x, y), (batch, x.shape[-2], picks, width // unit, x.stride(0) // unit))


def _check_picks(indices: Tensor, features: int) -> None:
    picks = indices.tolist() if indices.numel() <= _FEW_PICKS else [*map(int, torch.aminmax(indices))]
    if picks and not 0 <= min(picks) <= max(picks) < features:
        reference.check_picks("indices", indices, features)


def _check_values(input: Tensor, indices: Tensor) -> None:
    _check_picks(indices, input.shape[1])


def _run(device: Device, y: Tensor, input: Tensor, indices: Tensor) -> Launch | None:
    check = _check_values if device.target.is_cpu else None  # on a GPU it would wait for the device
    if check:
        check(input, indices)
    return gather(device, y, _with_dense_samples(input), indices)._replace(recheck=check) if y.numel() else None


def _allocate_backward(grad: Tensor, indices: Tensor, features: int) -> Tensor:
    checks.has_dtype("grad", grad)
    checks.has_shape("indices", indices, grad.shape[1:2])
    return _new_like(grad, indices, features)


def _run_backward(device: Device, dx: Tensor, grad: Tensor, indices: Tensor, features: int) -> None:
    if not dx.numel():
        return
    if device.target.is_cpu:
        _check_picks(indices, features)
    grad, (batch, picks, width), dtype = _with_dense_samples(grad), grad.shape, DTYPE_NAMES[grad.dtype]
    lanes = access_lanes(dtype) if _moves_vectors(device, grad, dx) else 1
    problem = Gradient(INDEX_NAMES[indices.dtype], dtype, lanes)
    plan(FEATURES_BACKWARD, problem, device, (batch * features, width)).launch(
        (indices.contiguous(), grad, dx, scratch(dx, features), scratch(dx, picks)),
        (batch, features, picks, width // lanes, grad.stride(0) // lanes, links_in_order()),
    )


forward_op = define(
    "permute_features(Tensor input, Tensor indices) -> Tensor",
    _allocate,
    _run,
    reference.permute_features,
    small_calls.FEATURES,
)
backward_op = define(
    "permute_features_backward(Tensor grad, Tensor indices, SymInt features) -> Tensor",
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


differentiate_with(PermuteFeatures.apply, forward_op)
