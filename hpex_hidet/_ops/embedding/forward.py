"""The lookup. The tensors that describe its tables may be on the host, whichever device holds the rest."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.embedding.schedule import PoolProblem
from _hpex_kernels.kernel import Target
from hpex_hidet._ops import capture, checks
from hpex_hidet._ops.autograd import Function, first_derivative, gradients_for
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.embedding.backward import SHARED_SCHEMA, backward_op, products_op
from hpex_hidet._ops.embedding.bags import Arguments, Bags, alignment_of, index_counts, is_vector
from hpex_hidet._ops.embedding.pool import pool
from hpex_hidet._ops.embedding.small_calls import EMBEDDING
from hpex_hidet._ops.embedding.tables import describe
from hpex_hidet._ops.op import define, differentiate_with
from hpex_hidet._ops.shortcuts import Shortcut, allocator
from hpex_hidet._reference import embedding as reference
from hpex_hidet._runtime.device import Device, Fault

_ANY_TARGET = Target("cpu", "avx2")  # the checks are the same for all


def _allocate(host_weights: Tensor, indice_weights: Tensor | None, *rest: Any) -> Tensor:
    *arguments, total_D, _, dtype = rest
    is_vector("host_weights", host_weights, checks.FLOATS)
    batch = Arguments(*arguments).check(host_weights, indice_weights)
    if not 0 < total_D <= host_weights.shape[0] * (arguments[3].shape[0] - 1):  # or the allocation could be vast
        raise ValueError(f"total_D must be the last of D_offsets, and host_weights must hold the rows, got {total_D}")
    return host_weights.new_empty((batch, total_D), dtype=dtype)


def _run(
    device: Device, output: Tensor, host_weights: Tensor, indice_weights: Tensor | None, *rest: Any
) -> Shortcut | None:
    *arguments, _, mean, dtype = rest
    size, target, place = host_weights.shape[0], device.target, host_weights.device
    bags = Arguments(*arguments).read(target, size, output.shape)
    if not bags.batch:
        return None
    tables, batch, new_output, is_cpu = bags.tables, bags.batch, allocator(output), target.is_cpu
    weights, uses = host_weights.contiguous(), bags.problem(indice_weights is not None, mean)
    dtypes = DTYPE_NAMES[weights.dtype], DTYPE_NAMES[dtype]
    problem = PoolProblem(uses, *dtypes, False, tables.panels, alignment_of(device, tables, weights))
    counts = index_counts(tables, batch)

    def look_up(output: Tensor, weights: Tensor, indice_weights: Tensor | None, bags: Bags) -> Tensor:
        fault = Fault() if is_cpu else None
        pool(device, problem, weights, output, fault, bags.tensors(indice_weights), bags.scalars, tables.widest)
        if fault:
            bags.check_values()
            raise RuntimeError("indices or offsets changed during the lookup")
        return output

    def shortcut(
        weights: Tensor, indice_weights: Tensor | None, indices: Tensor, offsets: Tensor, *rest: Any
    ) -> Tensor:
        count = indices.numel()
        is_sound = count in counts and (indice_weights is None or indice_weights.numel() == count)
        if is_sound and describe(rest[0], rest[1], rest[2], size, target, place) is tables:
            bags = Bags(tables, indices, offsets.contiguous(), batch)
            return look_up(new_output(), weights, indice_weights, bags)
        arguments: tuple[Any, ...] = weights, indice_weights, indices, offsets, *rest
        _run(device, output := _allocate(*arguments), *arguments)
        return output

    look_up(output, weights, indice_weights, bags)
    return shortcut if weights is host_weights else None


def _fall_back(host_weights: Tensor, indice_weights: Tensor | None, *rest: Any) -> Tensor:
    """The reference trusts its arguments: it would count a negative offset from the end."""
    arguments, total_D = Arguments(*rest[:-3]), rest[-3]
    shape = arguments.check(host_weights, indice_weights), total_D
    bags = arguments.read(_ANY_TARGET, host_weights.shape[0], shape)
    if bags.batch:
        bags.check_values()
    return reference.forward(host_weights, indice_weights, *rest)


forward_op = define(
    f"embedding(Tensor host_weights, Tensor? indice_weights, {SHARED_SCHEMA}, SymInt total_D, bool mean,"
    " ScalarType dtype) -> Tensor",
    _allocate,
    _run,
    _fall_back,
    EMBEDDING,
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


differentiate_with(Lookup.apply, forward_op)
