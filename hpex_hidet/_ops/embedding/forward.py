"""The lookup. The tensors that describe its tables may be on the host, whichever device holds the rest."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.embedding.schedule import PoolProblem
from _hpex_kernels.kernel import Target
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops._core.arguments import Arguments, Size
from hpex_hidet._ops._core.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import DECLINED, Shortcut, allocator
from hpex_hidet._ops.embedding import reference
from hpex_hidet._ops.embedding.backward import backward_op, products_op
from hpex_hidet._ops.embedding.bags import Bags, Layout, alignment_of, index_counts, is_vector
from hpex_hidet._ops.embedding.pool import pool
from hpex_hidet._ops.embedding.small_calls import EMBEDDING
from hpex_hidet._ops.embedding.tables import describe
from hpex_hidet._runtime.device import Device, Fault

_ANY_TARGET = Target("cpu", "avx2")  # the checks are the same for all


class Forward(Arguments):
    host_weights: Tensor
    indice_weights: Tensor | None
    indices: Tensor
    offsets: Tensor
    weights_offsets: Tensor
    D_offsets: Tensor
    kernel_mode: Tensor | None
    total_D: Size
    mean: bool
    dtype: torch.dtype


def _allocate(call: Forward) -> Tensor:
    weights, total_D = call.host_weights, call.total_D
    is_vector("host_weights", weights, checks.FLOATS)
    batch = Layout.of(call).check(weights, call.indice_weights)
    if not 0 < total_D <= weights.shape[0] * (call.D_offsets.shape[0] - 1):  # or the allocation could be vast
        raise ValueError(f"total_D must be the last of D_offsets, and host_weights must hold the rows, got {total_D}")
    return weights.new_empty((batch, total_D), dtype=call.dtype)


def _run(device: Device, output: Tensor, call: Forward) -> Shortcut | None:
    size, target, place = call.host_weights.shape[0], device.target, call.host_weights.device
    bags = Layout.of(call).read(target, size, output.shape)
    if not bags.batch:
        return None
    tables, batch, new_output, is_cpu = bags.tables, bags.batch, allocator(output), target.is_cpu
    weights, uses = call.host_weights.contiguous(), bags.problem(call.indice_weights is not None, call.mean)
    dtypes = DTYPE_NAMES[weights.dtype], DTYPE_NAMES[call.dtype]
    problem = PoolProblem(uses, *dtypes, False, tables.panels, alignment_of(device, tables, weights))
    counts = index_counts(tables, batch)

    def look_up(output: Tensor, weights: Tensor, indice_weights: Tensor | None, bags: Bags) -> Tensor:
        fault = Fault() if is_cpu else None
        pool(device, problem, weights, output, fault, bags.parameters(indice_weights), tables.widest)
        if fault:
            bags.check_values()
            raise RuntimeError("indices or offsets changed during the lookup")
        return output

    def shortcut(*arguments: Any) -> Any:
        weights, indice_weights, indices, offsets, weights_offsets, D_offsets, kernel_mode, *_ = arguments
        count = indices.numel()
        is_sound = count in counts and (indice_weights is None or indice_weights.numel() == count)
        if not (is_sound and describe(weights_offsets, D_offsets, kernel_mode, size, target, place) is tables):
            return DECLINED
        return look_up(new_output(), weights, indice_weights, Bags(tables, indices, offsets.contiguous(), batch))

    look_up(output, weights, call.indice_weights, bags)
    return shortcut if weights is call.host_weights else None


def _in_torch(call: Forward) -> Tensor:
    """The reference trusts its arguments: it would count a negative offset from the end."""
    shape = Layout.of(call).check(call.host_weights, call.indice_weights), call.total_D
    bags = Layout.of(call).read(_ANY_TARGET, call.host_weights.shape[0], shape)
    if bags.batch:
        bags.check_values()
    return reference.forward(*call)


forward_op = Op(
    "embedding",
    Forward,
    _allocate,
    _run,
    reference.forward,
    EMBEDDING,
    _in_torch,
    jagged=["indice_weights", "indices"],
    tags=capture.USES_THE_HOST,  # for the layout of the tables
)


class Lookup(Function):
    @staticmethod
    def forward(
        ctx: Any,
        host_weights: Tensor,
        indice_weights: Tensor | None,
        indices: Tensor,
        offsets: Tensor,
        weights_offsets: Tensor,
        D_offsets: Tensor,
        kernel_mode: Tensor | None,
        total_D: int,
        mean: bool,
        dtype: torch.dtype,
    ) -> Tensor:
        arguments = indices, offsets, weights_offsets, D_offsets, kernel_mode
        output: Tensor = forward_op(host_weights, indice_weights, *arguments, total_D, mean, dtype)
        # Only the weights' gradient reads the tables. Without it they may be updated before the backward pass.
        needs_tables = indice_weights is not None and indice_weights.requires_grad
        ctx.save_for_backward(host_weights if needs_tables else None, indice_weights, *arguments)
        ctx.size, ctx.mean, ctx.dtype = host_weights.shape[0], mean, host_weights.dtype
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        host_weights, indice_weights, *arguments = ctx.saved_tensors
        of_tables = of_weights = None
        if ctx.dtype is torch.float64:  # so that this falls back to the reference, as the forward pass did
            grad = grad.double()
        if ctx.needs_input_grad[0]:
            of_tables = first_derivative(backward_op, grad, indice_weights, *arguments, ctx.size, ctx.mean, ctx.dtype)
        if ctx.needs_input_grad[1]:
            products = first_derivative(products_op, grad, host_weights, *arguments, ctx.mean)
            of_weights = products.to(indice_weights.dtype)
        return gradients_for(ctx, of_tables, of_weights)


forward_op.differentiate_with(Lookup.apply)
