"""The backward op. One launch takes the gradient back to the tokens, and one more serves each list of matrices."""

from collections.abc import Iterator, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import MatrixProblem, Problem, Sizes
from _hpex_kernels.moe.schedule import BACKWARD, MATRIX_GRADIENT, most_experts
from hpex_hidet._ops._core import fallback, layout
from hpex_hidet._ops._core.arguments import Tensors
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops.moe import launch, matrices, reference, validation
from hpex_hidet._ops.moe.arguments import NOT_MATRICES, Backward
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan


def allocate(call: Backward) -> list[Tensor]:
    """A matrix's gradient is dense along the same axis as the matrix, or autograd would copy it."""
    experts, grad = validation.check_backward(call), call.grad
    rows: list[tuple[Tensor, Sequence[int]]] = [(grad, grad.shape), (call.router_weights, call.ids.shape)]
    rows += [(grad, (experts, like.shape[-1])) for like in (call.projections, grad)]
    results = [like.new_empty(shape) for like, shape in compress(rows, call.wanted)]
    wanted = iter(call.wanted[NOT_MATRICES:])
    for listed in filter(None, (call.gate, call.up, call.down)):
        *leading, height, width = listed[0].shape
        strides = (1, height) if matrices.has_dense_columns(listed[0]) else (width, 1)
        geometry = listed[0].shape, (height * width,) * len(leading) + strides
        results += [grad.new_empty_strided(*geometry) for _ in compress(listed, wanted)]
    return results


class _Wanted(NamedTuple):
    """The gradients of one list."""

    experts: Sequence[int]
    results: Tensors


def _wanted_of(listed: Tensors, wanted: Iterator[bool], results: Iterator[Tensor]) -> _Wanted:
    places = [*compress(range(len(listed)), wanted)]
    is_stack = places and listed[0].dim() == 3
    return _Wanted(range(len(listed[0])) if is_stack else places, [*islice(results, len(places))])


def _sum_over_slots(
    device: Device, wanted: _Wanted, outputs: Tensor, inputs: Tensor, ends: Tensor, permuted: bool, sizes: Sizes
) -> None:
    """From each slot's inputs to a projection, and the gradient of its outputs."""
    has_a_row_an_output = permuted != matrices.has_dense_columns(wanted.results[0])
    left, right = (outputs, inputs) if has_a_row_an_output else (inputs, outputs)
    problem = MatrixProblem(DTYPE_NAMES[left.dtype])
    if not device.target.is_cpu:
        problem = MatrixProblem(problem.dtype, most_experts(sizes.experts), layout.aligned(device, left, right))
    plan(MATRIX_GRADIENT, problem, device, (len(left), sizes.experts, left.shape[1], right.shape[1])).launch(
        table=matrices.MatrixTable(wanted.results, integers=wanted.experts),
        **dict(
            left=left, right=right, ends=ends, count=len(wanted.experts), height=left.shape[1], width=right.shape[1]
        ),
        **dict(left_stride=left.stride(0), right_stride=right.stride(0), workers=launch.workers_for(device, sizes)),
    )


def _take_back(device: Device, call: Backward, sizes: Sizes, written: dict[str, Any]) -> None:
    grad, x = layout.with_dense_rows(call.grad), None if call.x is None else layout.with_dense_rows(call.x)
    weights = matrices.describe(call.gate, call.up, call.down, call.permuted, sizes.inner)
    read = {
        "grad": grad,
        "x": x,
        "projections": call.projections.contiguous(),
        "down_bias": launch.dense(call.down_bias),
    }
    dtypes = DTYPE_NAMES[grad.dtype], DTYPE_NAMES[call.router_weights.dtype]
    problem = Problem(*dtypes, call.activation, weights.permuted, interleaved=call.interleaved)
    problem, workers = (
        launch.for_device(device, problem, sizes, weights, *read.values()),
        launch.workers_for(device, sizes),
    )
    chosen: Plan[Any] = plan(BACKWARD, problem, device, sizes)
    scratch, given = chosen.schedule.scratch(problem, sizes, workers), {n for n in written if written[n] is not None}
    chosen.launch(
        **read | written | launch.routing(call) | sizes._asdict(),
        table=weights.table,
        routes=grad.new_empty(scratch.routes, dtype=torch.uint8),
        products=grad.new_empty(scratch.products, dtype=torch.uint8) if "dx" in given else None,
        grad_stride=launch.row_stride(grad),
        x_stride=0 if x is None else launch.row_stride(x),
        gate_stride=weights.strides[0],
        down_stride=weights.strides[2],
        parts=2 if call.up else 1,
        wants_dx=int("dx" in given),
        wants_biases=int("d_gating_bias" in given or "d_down_bias" in given),
        wants_projections=int("d_projections" in given),
        workers=workers,
    )


def run(device: Device, outputs: list[Tensor], call: Backward) -> None:
    if not all(sizes := launch.sizes_of(call, call.grad)):
        if sizes.inner or call.down_bias is None:
            for output in outputs:
                output.zero_()
        else:
            fallback.copy_results(outputs, reference.backward(*call))
        return
    results, wanted = iter(outputs), iter(call.wanted)
    written = {
        name: next(results) if next(wanted) else None for name in ("dx", "d_router", "d_gating_bias", "d_down_bias")
    }
    gate, up, down = (_wanted_of(listed, wanted, results) for listed in (call.gate, call.up, call.down))

    def by_slot(width: int, is_needed: object = True) -> Any:
        return call.grad.new_empty(sizes.tokens * sizes.top_k, width) if is_needed else None

    sorted_x, sorted_grad = by_slot(sizes.hidden, gate.results or up.results), by_slot(sizes.hidden, down.results)
    d_projections = by_slot(2 * sizes.inner, any(call.wanted[:3]) or sorted_x is not None)
    gated, ends = by_slot(sizes.inner), call.grad.new_empty(sizes.experts, dtype=torch.int32)
    written |= dict(d_projections=d_projections, gated=gated, sorted_x=sorted_x, sorted_grad=sorted_grad, ends=ends)
    _take_back(device, call, sizes, written)

    if down.results:
        _sum_over_slots(device, down, sorted_grad, gated, ends, call.permuted, sizes)
    if sorted_x is not None:
        for part, d_part in zip((gate, up), d_projections.chunk(2 if call.up else 1, 1), strict=False):
            if part.results:
                _sum_over_slots(device, part, d_part, sorted_x, ends, call.permuted, sizes)
