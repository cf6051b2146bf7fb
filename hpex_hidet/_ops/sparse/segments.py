"""Picking segments of a jagged tensor. `lengths` is `[segments]`, or `[segments, batch]` with a row for each."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.sparse.schedule import OFFSETS, SEGMENTS, SEGMENTS_BACKWARD, Gradient, Offsets, Segments
from hpex_hidet._ops import capture, checks
from hpex_hidet._ops.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.op import define, differentiate_with
from hpex_hidet._ops.sparse import features
from hpex_hidet._ops.sparse.common import INDEX_NAMES, INDICES, fits, is_vector, links_in_order, scan_workers, scratches
from hpex_hidet._reference import sparse as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

Results = tuple[Tensor, Tensor, Tensor]
"""The lengths, the indices and the weights, which are empty if none were given."""


class _Sums(NamedTuple):
    starts: Tensor
    """Of the input's segments, and then their end."""
    offsets: Tensor
    """The same for the result."""
    shifts: Tensor
    """How much further on each segment of the result lies in the input."""
    totals: Tensor
    """The two ends. Bad data makes one of them too large for any tensor."""


def _prefix_sums(device: Device, permute: Tensor, lengths: Tensor, picked_lengths: Tensor | None) -> _Sums:
    """`picked_lengths` can be filled on the way, if each segment has one length."""
    rows, picks = lengths.shape[0], permute.numel()
    if not lengths.numel():
        lengths = lengths.new_zeros(rows)
    width = lengths.numel() // rows if rows else 1
    problem = Offsets(INDEX_NAMES[permute.dtype], INDEX_NAMES[lengths.dtype])
    chosen = plan(OFFSETS, problem, device, (rows * width, picks))
    workers = scan_workers(chosen, rows * width), scan_workers(chosen, picks)
    starts, offsets, shifts, partials, totals = scratches(lengths, rows + 1, picks + 1, picks, max(workers), 2)
    chosen.launch(
        (permute, lengths.contiguous(), picked_lengths, starts, offsets, shifts, partials, totals),
        (rows, width, picks, picked_lengths is not None, *workers),
    )
    return _Sums(starts, offsets, shifts, totals)


def _checked_size(sums: _Sums, permute: Tensor, lengths: Tensor, count: int, output_size: int | None) -> int:
    """Waits for the device."""
    input_size, size = sums.totals.tolist()
    if input_size != count or output_size not in (None, size) or size > checks.MAX_EXTENT:
        reference.check_segments(permute, lengths, count, output_size)
        raise ValueError("permute may pick at most 2**30 indices in all")
    return size


def _check_layout(permute: Tensor, lengths: Tensor, values: Tensor) -> None:
    is_vector("permute", permute, values)
    checks.has_dtype("lengths", lengths, INDICES)
    checks.is_beside("lengths", lengths, values)
    if lengths.dim() not in (1, 2):
        raise ValueError(f"lengths must have one or two axes, got shape {list(lengths.shape)}")
    fits("permute", permute.numel())
    fits("lengths", lengths.numel())
    fits("lengths", lengths.shape[0], "rows")


def _allocate(
    permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None, output_size: int | None
) -> Results:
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
    new_weights = indices.new_empty(0) if weights is None else weights.new_empty(size)
    return lengths.new_empty(shape), indices.new_empty(size), new_weights


def _fake(
    permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None, output_size: int | None
) -> Results:
    size = torch.library.get_ctx().new_dynamic_size() if output_size is None else output_size
    return _allocate(permute, lengths, indices, weights, size)  # type: ignore[arg-type]


def _run(
    device: Device,
    results: Results,
    permute: Tensor,
    lengths: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    output_size: int | None,
) -> None:
    new_lengths, new_indices, new_weights = results
    if output_size is None and permute.is_cuda:
        capture.refuse("A permutation without permuted_lengths_sum", "its result's size depends on the data")
    permute, count, is_flat = permute.contiguous(), indices.numel(), lengths.dim() == 1
    sums = _prefix_sums(device, permute, lengths, new_lengths if is_flat else None)
    size = output_size
    if size is None or device.target.is_cpu:
        size = _checked_size(sums, permute, lengths, count, output_size)
    if output_size is None:
        new_indices.resize_(size)
        if weights is not None:
            new_weights.resize_(size)
    if not is_flat and new_lengths.numel():
        features.gather(device, new_lengths, lengths.contiguous(), permute).start()

    problem = Segments(indices.itemsize, 0 if weights is None else weights.itemsize)
    values = indices.contiguous(), None if weights is None else weights.contiguous()
    plan(SEGMENTS, problem, device, (permute.numel(), size)).launch(
        (*values, new_indices, new_weights, new_lengths, sums.offsets, sums.shifts, sums.totals),
        (permute.numel(), count, size, new_lengths.nbytes // 4),
    )


def _allocate_backward(grad: Tensor, permute: Tensor, lengths: Tensor, count: int) -> Tensor:
    is_vector("grad", grad, grad, checks.FLOATS)
    _check_layout(permute, lengths, grad)
    fits("grad", grad.numel())
    fits("weights", count)
    return grad.new_empty(count)


def _run_backward(device: Device, result: Tensor, grad: Tensor, permute: Tensor, lengths: Tensor, count: int) -> None:
    permute, rows, picks = permute.contiguous(), lengths.shape[0], permute.numel()
    sums = _prefix_sums(device, permute, lengths, None)
    if device.target.is_cpu:
        _checked_size(sums, permute, lengths, count, grad.numel())
    problem = Gradient(INDEX_NAMES[permute.dtype], DTYPE_NAMES[grad.dtype])
    links = scratches(grad, rows, picks)
    plan(SEGMENTS_BACKWARD, problem, device, (rows, count)).launch(
        (permute, grad.contiguous(), result, sums.starts, sums.offsets, sums.totals, *links),
        (rows, picks, count, grad.numel(), links_in_order()),
    )


forward_op = define(
    "permute_segments(Tensor permute, Tensor lengths, Tensor indices, Tensor? weights, SymInt? output_size)"
    " -> (Tensor, Tensor, Tensor)",
    _allocate,
    _run,
    reference.permute_segments,
    dynamic_fake=_fake,
)
backward_op = define(
    "permute_segments_backward(Tensor grad, Tensor permute, Tensor lengths, SymInt count) -> Tensor",
    _allocate_backward,
    _run_backward,
    reference.permute_segments_backward,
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


differentiate_with(PermuteSegments.apply, forward_op)
