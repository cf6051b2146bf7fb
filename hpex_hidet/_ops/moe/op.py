"""The registered ops. Their reference says what the lists may hold."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import Activation, Problem, Scratch, Sizes
from _hpex_kernels.moe.schedule import MIXTURE, PEAKS, for_cuda
from hpex_hidet._ops._core import checks, layout
from hpex_hidet._ops._core.arguments import Arguments, Tensors
from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops.moe import matrices, reference, validation
from hpex_hidet._ops.moe.small_calls import MOE
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

_UNROUTED = None, None, (), 0
_FLOPS_PER_WORKER = 1 << 18  # less than this is done sooner than another thread can be woken


class Mixture(Arguments):
    x: Tensor
    ids: Tensor
    router_weights: Tensor
    gate: Tensors
    up: Tensors
    down: Tensors
    permuted: bool
    activation: Activation
    first_expert: int


class Peaks(Arguments):
    """Every token goes to every expert."""

    x: Tensor
    gate: Tensors
    up: Tensors
    permuted: bool
    activation: Activation


def _allocate(call: Mixture) -> Tensor:
    x, gate, up, permuted = call.x, call.gate, call.up, call.permuted
    experts = validation.check_gating(x, gate, up, permuted, call.activation)
    validation.check_down(x, call.down, experts, validation.inner_size(gate, up, permuted), permuted)
    validation.check_routing(x, call.ids, call.router_weights)
    return x.new_empty(x.shape)


def _allocate_peaks(call: Peaks) -> Tensor:
    return call.x.new_empty(validation.check_gating(*call), dtype=torch.promote_types(call.x.dtype, torch.float32))


def _run(device: Device, y: Tensor, call: Mixture | Peaks) -> None:
    x, gate, up, permuted = call.x, call.gate, call.up, call.permuted
    ids, router_weights, down, first_expert = (
        (call.ids, call.router_weights, call.down, call.first_expert) if isinstance(call, Mixture) else _UNROUTED
    )
    experts = len(reference.by_expert(gate))
    top_k = experts if ids is None else ids.shape[1]
    sizes = Sizes(len(x), top_k, experts, x.shape[1], validation.inner_size(gate, up, permuted))
    if not all(sizes):
        y.zero_()
        return
    if max(sizes.tokens * top_k, sizes.hidden, sizes.inner) > checks.MAX_EXTENT:
        raise ValueError(f"tokens times top_k, and each side of a matrix, may be at most 2**30; got {sizes}")
    x, weights = layout.with_dense_rows(x), matrices.describe(gate, up, down, permuted, sizes.inner)
    x_stride, router = x.stride(0) if len(x) > 1 else sizes.hidden, x if router_weights is None else router_weights
    problem = Problem(DTYPE_NAMES[x.dtype], DTYPE_NAMES[router.dtype], call.activation, weights.permuted)
    if not device.target.is_cpu:
        is_aligned = layout.aligned(device, x) and weights.are_aligned(x.itemsize)
        problem = for_cuda(problem, sizes, is_aligned and sizes.inner * x.itemsize % 16 == 0)
    flops = sizes.tokens * top_k * sizes.hidden * sizes.inner
    workers = min(max(flops // _FLOPS_PER_WORKER, 1), device.processors())
    chosen: Plan[Any]
    if ids is None or router_weights is None:
        chosen = plan(PEAKS, problem, device, sizes)
        scratch: Scratch = chosen.schedule.peaks_scratch(problem, sizes, workers)
    else:
        ids, router_weights = ids.long().contiguous(), router_weights.contiguous()
        chosen = plan(MIXTURE, problem, device, sizes)
        scratch = chosen.schedule.scratch(problem, sizes, workers)
    gate_stride, up_stride, down_stride = weights.strides
    chosen.launch(
        **dict(table=weights.table, x=x, ids=ids, router_weights=router_weights, y=y, first_expert=first_expert),
        **{name: x.new_empty(size, dtype=torch.uint8) if size else None for name, size in scratch._asdict().items()},
        **sizes._asdict(),
        **dict(x_stride=x_stride, gate_stride=gate_stride, up_stride=up_stride, down_stride=down_stride),
        up_offset=weights.up_offset,
        workers=workers,
    )


mixture_op = Op("moe", Mixture, _allocate, _run, reference.mixture, MOE)
peaks_op = Op("moe_peaks", Peaks, _allocate_peaks, _run, reference.peaks, MOE)

_NO_GRADIENT = (
    "mixture_of_experts has no gradient, as on Gaudi: call it under torch.no_grad(), and train with a loop over the "
    "experts"
)
mixture_op.refuse_gradient(_NO_GRADIENT)
peaks_op.refuse_gradient(_NO_GRADIENT)


def with_autocast(x: Tensor, *lists: Tensors) -> tuple[Tensor, list[Tensors]]:
    """Casts as for `linear`."""
    if (dtype := autocast_dtype(x)) is None:
        return x, list(lists)

    def cast_one(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in DTYPE_NAMES else tensor

    return cast_one(x), [[cast_one(matrix) for matrix in one] for one in lists]
