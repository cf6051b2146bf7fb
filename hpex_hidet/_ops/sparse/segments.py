"""Picking segments of a jagged tensor. `lengths` is `[segments]`, or `[segments, batch]` with a row for each."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.sparse.schedule import SEGMENTS, SEGMENTS_BACKWARD, Gradient, Segments
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops._core.arguments import Arguments, Size
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES, MAX_EXTENT
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Shortcut
from hpex_hidet._ops.sparse import features, reference, small_calls
from hpex_hidet._ops.sparse.common import INDEX_NAMES, INDICES, fits, is_vector, links_in_order, scratches
from hpex_hidet._ops.sparse.prefix_sums import Scan, checked_size
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

Results = tuple[Tensor, Tensor, Tensor]
"""The lengths, the indices and the weights, which are empty if none were given."""


class Forward(Arguments):
    permute: Tensor
    lengths: Tensor
    indices: Tensor
    weights: Tensor | None
    output_size: Size | None


class Backward(Arguments):
    grad: Tensor
    permute: Tensor
    lengths: Tensor
    count: Size


def _check_layout(permute: Tensor, lengths: Tensor, values: Tensor) -> None:
    is_vector("permute", permute, values)
    checks.has_dtype("lengths", lengths, INDICES)
    checks.is_beside("lengths", lengths, values)
    if lengths.dim() not in (1, 2):
        raise ValueError(f"lengths must have one or two axes, got shape {list(lengths.shape)}")
    fits("permute", permute.numel())
    fits("lengths", lengths.numel())
    fits("lengths", lengths.shape[0], "rows")


def _new_values(indices: Tensor, weights: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
    return indices.new_empty(size), indices.new_empty(0) if weights is None else weights.new_empty(size)


def _allocate(call: Forward) -> Results:
    permute, lengths, indices, weights, output_size = call
    is_vector("indices", indices, indices)
    _check_layout(permute, lengths, indices)
    if weights is not None:
        is_vector("weights", weights, indices, (*checks.FLOATS, *INDICES))
        checks.has_shape("weights", weights, indices.shape)
    size, picks = 0 if output_size is None else output_size, permute.numel()
    shape = (picks, lengths.shape[1]) if lengths.dim() == 2 else (picks,)
    fits("indices", indices.numel())
    fits("the permuted lengths", picks * shape[-1] if len(shape) == 2 else 0)
    fits("the result, by permuted_lengths_sum,", size)
    return lengths.new_empty(shape), *_new_values(indices, weights, size)


def _fake(call: Forward) -> Results:
    is_known = call.output_size is not None
    return _allocate(call if is_known else call.replace(output_size=torch.library.get_ctx().new_dynamic_size()))


def _run(device: Device, results: Results, call: Forward) -> Shortcut | None:
    permute, lengths, indices, weights, output_size = call
    is_dense = permute.is_contiguous() and lengths.is_contiguous()
    permute, lengths, indices = permute.contiguous(), lengths.contiguous(), indices.contiguous()
    weights = None if weights is None else weights.contiguous()
    scan = Scan(device, permute, lengths)
    problem = Segments(indices.itemsize, 0 if weights is None else weights.itemsize)
    picks, shape, length_words = permute.numel(), tuple(results[0].shape), results[0].nbytes // 4
    is_cpu, is_flat, gather = device.target.is_cpu, lengths.dim() == 1, None
    if not is_flat and results[0].numel():
        gathering, sizes = features.gathering(device, results[0], lengths, permute)
        gather = gathering.with_scalars(**sizes)

    def shortcut(
        permute: Tensor,
        lengths: Tensor,
        indices: Tensor,
        weights: Tensor | None,
        size: int | None,
        results: Results | None = None,
    ) -> Results:
        count = indices.numel()
        if (
            count > MAX_EXTENT
            or not 0 <= (size or 0) <= MAX_EXTENT
            or (weights is not None and weights.numel() != count)
        ):
            _allocate(Forward(permute, lengths, indices, weights, size))  # which raises
        if size is None and not is_cpu and permute.is_cuda:
            capture.refuse("A permutation without permuted_lengths_sum", "its result's size depends on the data")
        new_lengths = results[0] if results else lengths.new_empty(*shape)
        sums = scan.run(permute, lengths, new_lengths if is_flat else None)
        if is_cpu or size is None:
            size = checked_size(sums, permute, lengths, count, size)
        if gather:
            gather({"permute": permute, "x": lengths, "y": new_lengths})
        new_indices, new_weights = _resized(results, weights, size) if results else _new_values(indices, weights, size)
        plan(SEGMENTS, problem, device, (picks, size)).launch(
            indices=indices,
            weights=weights,
            new_indices=new_indices,
            new_weights=new_weights,
            new_lengths=new_lengths,
            picks=picks,
            count=count,
            size=size,
            length_words=length_words,
            offsets=sums.offsets,
            shifts=sums.shifts,
            totals=sums.totals,
        )
        scan.spares.append(sums)
        return new_lengths, new_indices, new_weights

    shortcut(permute, lengths, indices, weights, output_size, results)
    return shortcut if is_dense else None


def _resized(results: Results, weights: Tensor | None, size: int) -> tuple[Tensor, Tensor]:
    return results[1].resize_(size), results[2] if weights is None else results[2].resize_(size)


def _allocate_backward(call: Backward) -> Tensor:
    grad, permute, lengths, count = call
    is_vector("grad", grad, grad, checks.FLOATS)
    _check_layout(permute, lengths, grad)
    fits("grad", grad.numel())
    fits("weights", count)
    return grad.new_empty(count)


def _run_backward(device: Device, result: Tensor, call: Backward) -> None:
    grad, permute, lengths, count = call
    permute, rows, picks = permute.contiguous(), lengths.shape[0], permute.numel()
    sums = Scan(device, permute, lengths).run(permute, lengths.contiguous(), None)
    if device.target.is_cpu:
        checked_size(sums, permute, lengths, count, grad.numel())
    problem = Gradient(INDEX_NAMES[permute.dtype], DTYPE_NAMES[grad.dtype])
    latest, earlier = scratches(grad, rows, picks)
    plan(SEGMENTS_BACKWARD, problem, device, (rows, count)).launch(
        **dict(permute=permute, grad=grad.contiguous(), result=result, latest=latest, earlier=earlier),
        **dict(rows=rows, picks=picks, count=count, size=grad.numel(), in_order=links_in_order()),
        **vars(sums),
    )


forward_op = Op(
    "permute_segments",
    Forward,
    _allocate,
    _run,
    reference.permute_segments,
    small_calls.SEGMENTS,
    dynamic_fake=_fake,
    jagged=["indices", "weights", "output_size"],
)
backward_op = Op(
    "permute_segments_backward",
    Backward,
    _allocate_backward,
    _run_backward,
    reference.permute_segments_backward,
    small_calls.SEGMENTS,
)


class PermuteSegments(Function):
    @staticmethod
    def forward(
        ctx: Any, permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None, output_size: int | None
    ) -> Results:
        ctx.save_for_backward(permute, lengths)
        ctx.set_materialize_grads(False)  # or the integer results would get tensors of zeros
        ctx.count = indices.numel()
        return forward_op(permute, lengths, indices, weights, output_size)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if grads[2] is None:
            return gradients_for(ctx)
        permute, lengths = ctx.saved_tensors
        return None, None, None, first_derivative(backward_op, grads[2], permute, lengths, ctx.count), None


forward_op.differentiate_with(PermuteSegments.apply)
