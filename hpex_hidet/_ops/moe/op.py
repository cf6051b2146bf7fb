"""The registered ops. Their reference says what the lists may hold."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import Activation, Problem, Scratch, Sizes
from _hpex_kernels.moe.schedule import MIXTURE, PEAKS, for_cuda
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.autocast import autocast_dtype
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.moe import matrices, validation
from hpex_hidet._ops.moe.small_calls import MOE
from hpex_hidet._ops.op import Launch, define, differentiate_with
from hpex_hidet._reference import moe as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import Plan, plan

Tensors = Sequence[Tensor]

_FLOPS_PER_WORKER = 1 << 18  # less than this is done sooner than another thread can be woken


def _allocate(
    x: Tensor,
    ids: Tensor,
    router_weights: Tensor,
    gate: Tensors,
    up: Tensors,
    down: Tensors,
    permuted: bool,
    activation: str,
    first_expert: int,
) -> Tensor:
    experts = validation.check_gating(x, gate, up, permuted, activation)
    validation.check_down(x, down, experts, validation.inner_size(gate, up, permuted), permuted)
    validation.check_routing(x, ids, router_weights)
    return x.new_empty(x.shape)


def _allocate_peaks(x: Tensor, gate: Tensors, up: Tensors, permuted: bool, activation: str) -> Tensor:
    experts = validation.check_gating(x, gate, up, permuted, activation)
    return x.new_empty(experts, dtype=torch.promote_types(x.dtype, torch.float32))


def _run(
    device: Device,
    y: Tensor,
    x: Tensor,
    ids: Tensor | None,
    router_weights: Tensor | None,
    gate: Tensors,
    up: Tensors,
    down: Tensors,
    permuted: bool,
    activation: str,
    first_expert: int,
) -> Launch | None:
    """Without `ids`, it finds the peaks, for which every token goes to every expert."""
    experts = len(reference.by_expert(gate))
    top_k = experts if ids is None else ids.shape[1]
    sizes = Sizes(len(x), top_k, experts, x.shape[1], validation.inner_size(gate, up, permuted))
    if not all(sizes):
        y.zero_()
        return None
    if max(sizes.tokens * top_k, sizes.hidden, sizes.inner) > checks.MAX_EXTENT:
        raise ValueError(f"tokens times top_k, and each side of a matrix, may be at most 2**30; got {sizes}")
    x, weights = layout.with_dense_rows(x), matrices.describe(gate, up, down, permuted, sizes.inner)
    x_stride, router = x.stride(0) if len(x) > 1 else sizes.hidden, x if router_weights is None else router_weights
    problem = Problem(DTYPE_NAMES[x.dtype], DTYPE_NAMES[router.dtype], cast(Activation, activation), weights.permuted)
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
    buffers = [x.new_empty(size, dtype=torch.uint8) if size else None for size in scratch]
    scalars = *sizes[:3], first_expert, *sizes[3:], x_stride, *weights.strides, weights.up_offset, workers
    return Launch(chosen, (weights.table, x, ids, router_weights, y, *buffers), scalars)


def _run_peaks(
    device: Device, found: Tensor, x: Tensor, gate: Tensors, up: Tensors, permuted: bool, activation: str
) -> Launch | None:
    return _run(device, found, x, None, None, gate, up, (), permuted, activation, 0)


mixture_op = define(
    "moe(Tensor x, Tensor ids, Tensor router_weights, Tensor[] gate, Tensor[] up, Tensor[] down, bool permuted,"
    " str activation, int first_expert) -> Tensor",
    _allocate,
    _run,
    reference.mixture,
    MOE,
)
peaks_op = define(
    "moe_peaks(Tensor x, Tensor[] gate, Tensor[] up, bool permuted, str activation) -> Tensor",
    _allocate_peaks,
    _run_peaks,
    reference.peaks,
    MOE,
)


class _ForwardOnly(torch.autograd.Function):
    """Evaluation need not turn gradients off, and training finds out at its first backward pass."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], Tensor], *tensors: Tensor) -> Tensor:
        return call()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> NoReturn:
        raise RuntimeError(
            "mixture_of_experts has no gradient, as on Gaudi: call it under torch.no_grad(), and train with a loop "
            "over the experts"
        )


def _refuse_gradient(op: Callable[..., Tensor]) -> None:
    def apply(*arguments: Any) -> Tensor:
        values = (one for value in arguments for one in (value if isinstance(value, list) else [value]))
        return _ForwardOnly.apply(lambda: op(*arguments), *(one for one in values if isinstance(one, Tensor)))

    differentiate_with(apply, op)


_refuse_gradient(mixture_op)
_refuse_gradient(peaks_op)


def with_autocast(x: Tensor, *lists: Tensors) -> tuple[Tensor, list[Tensors]]:
    """Casts as for `linear`."""
    if (dtype := autocast_dtype(x)) is None:
        return x, list(lists)

    def cast_one(tensor: Tensor) -> Tensor:
        return tensor.to(dtype) if tensor.dtype in DTYPE_NAMES else tensor

    return cast_one(x), [[cast_one(matrix) for matrix in one] for one in lists]
