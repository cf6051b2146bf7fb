"""The forward launches, and what the backward pass shares with them."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import Problem, Scratch, Sizes
from _hpex_kernels.moe.schedule import MIXTURE, PEAKS, for_cuda
from hpex_hidet._ops._core import checks, fallback, layout
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops.moe import matrices, reference, validation
from hpex_hidet._ops.moe.arguments import Backward, Mixture, Peaks
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

_FLOPS_PER_WORKER = 1 << 18  # less than this is done sooner than another thread can be woken


def sizes_of(call: Mixture | Peaks | Backward, x: Tensor) -> Sizes:
    experts = len(reference.by_expert(call.gate))
    top_k = experts if isinstance(call, Peaks) else call.ids.shape[1]
    sizes = Sizes(len(x), top_k, experts, x.shape[1], validation.inner_size(call.gate, call.up, call.permuted))
    if max(sizes.tokens * top_k, sizes.hidden, sizes.inner) > checks.MAX_EXTENT:
        raise ValueError(f"tokens times top_k, and each side of a matrix, may be at most 2**30; got {sizes}")
    return sizes


def workers_for(device: Device, sizes: Sizes) -> int:
    flops = sizes.tokens * sizes.top_k * sizes.hidden * sizes.inner
    return min(max(flops // _FLOPS_PER_WORKER, 1), device.processors())


def for_device(device: Device, problem: Problem, sizes: Sizes, weights: matrices.Matrices, *rows: Any) -> Problem:
    """`rows` are the other tensors that the kernel reads a row at a time. Only the first may not be None."""
    if device.target.is_cpu:
        return problem._replace(biased=False, keeps_projections=False)  # one program looks for null pointers
    item_bytes = rows[0].itemsize
    is_aligned = layout.aligned(device, *rows) and weights.are_aligned(item_bytes)
    return for_cuda(problem, sizes, is_aligned and sizes.inner * item_bytes % 16 == 0)


def row_stride(rows: Tensor) -> int:
    return rows.stride(0) if len(rows) > 1 else rows.shape[1]


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def routing(call: Mixture | Backward) -> dict[str, Any]:
    """With the gate's constants, as both passes' kernels take them."""
    tensors = {"ids": call.ids.long().contiguous(), "router_weights": call.router_weights.contiguous()}
    return {**tensors, "first_expert": call.first_expert, "alpha": call.alpha, "limit": call.limit}


def _launch(
    chosen: Plan[Any], scratch: Scratch, x: Tensor, sizes: Sizes, weights: matrices.Matrices, **named: Any
) -> None:
    gate_stride, up_stride, down_stride = weights.strides
    chosen.launch(
        **{name: x.new_empty(size, dtype=torch.uint8) if size else None for name, size in scratch._asdict().items()},
        **dict(table=weights.table, x=x, x_stride=row_stride(x), up_offset=weights.up_offset),
        **dict(gate_stride=gate_stride, up_stride=up_stride, down_stride=down_stride),
        **sizes._asdict(),
        **named,
    )


def mix(device: Device, outputs: Tensor | tuple[Tensor, Tensor], call: Mixture) -> None:
    y, projections = (outputs, None) if isinstance(outputs, Tensor) else outputs
    if not all(sizes := sizes_of(call, call.x)):
        if call.down_bias is None and call.gating_bias is None:
            for output in (y,) if projections is None else outputs:
                output.zero_()
        else:  # with nothing to multiply, the biases are all that is left
            results = reference.mixture_with_projections(*call)
            fallback.copy_results(outputs, results[0] if projections is None else results)
        return
    x, weights = (
        layout.with_dense_rows(call.x),
        matrices.describe(call.gate, call.up, call.down, call.permuted, sizes.inner),
    )
    biases = {"gating_bias": dense(call.gating_bias), "down_bias": dense(call.down_bias)}
    problem = Problem(
        DTYPE_NAMES[x.dtype],
        DTYPE_NAMES[call.router_weights.dtype],
        call.activation,
        weights.permuted,
        biased=call.gating_bias is not None or call.down_bias is not None,
        keeps_projections=projections is not None,
        interleaved=call.interleaved,
    )
    problem, workers = for_device(device, problem, sizes, weights, x, *biases.values()), workers_for(device, sizes)
    chosen: Plan[Any] = plan(MIXTURE, problem, device, sizes)
    scratch = chosen.schedule.scratch(problem, sizes, workers)
    _launch(
        chosen, scratch, x, sizes, weights, y=y, projections=projections, workers=workers, **biases, **routing(call)
    )


def measure(device: Device, y: Tensor, call: Peaks) -> None:
    if not all(sizes := sizes_of(call, call.x)):
        y.zero_()
        return
    x, weights = layout.with_dense_rows(call.x), matrices.describe(call.gate, call.up, (), call.permuted, sizes.inner)
    problem = Problem(DTYPE_NAMES[x.dtype], DTYPE_NAMES[x.dtype], call.activation, weights.permuted)
    problem, workers = for_device(device, problem, sizes, weights, x), workers_for(device, sizes)
    chosen: Plan[Any] = plan(PEAKS, problem, device, sizes)
    scratch = chosen.schedule.peaks_scratch(problem, sizes, workers)
    _launch(chosen, scratch, x, sizes, weights, ids=None, router_weights=None, y=y, first_expert=0, workers=workers)
