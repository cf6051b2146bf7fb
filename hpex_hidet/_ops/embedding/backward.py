"""The gradients of a lookup. Neither reports bad indices or offsets, which give none."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.embedding import schedule
from _hpex_kernels.embedding.schedule import BagProblem, PoolProblem, ProductProblem, SortProblem
from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops import capture, checks, layout
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.embedding.bags import Arguments, Bags, alignment_of, is_vector
from hpex_hidet._ops.embedding.pool import pool
from hpex_hidet._ops.embedding.small_calls import EMBEDDING
from hpex_hidet._ops.op import define
from hpex_hidet._reference import embedding as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

Entries = tuple[Tensor, Tensor | None]
"""For each use of a row: which row and which piece of the gradient, and what that piece is multiplied by."""


def _check(grad: Tensor, indice_weights: Tensor | None, arguments: Arguments) -> None:
    checks.has_rows("grad", grad)
    checks.has_shape("grad", grad, (arguments.check(grad, indice_weights), grad.shape[-1]))


def _new_entries(like: Tensor, count: int, is_scaled: bool) -> Entries:
    return like.new_empty(count, dtype=torch.int64), like.new_empty(count, dtype=torch.float32) if is_scaled else None


def _list_entries(device: Device, bags: Bags, indice_weights: Tensor | None, mean: bool) -> Entries:
    problem, count = bags.problem(indice_weights is not None, mean), len(bags.indices)
    entries = _new_entries(bags.indices, count + bags.tables.singles * bags.batch, problem.weighted or mean)
    listing = plan(schedule.ENTRIES, problem, device, (bags.segments, count))
    listing.launch((*entries, *bags.tensors(indice_weights)), (*bags.scalars, bags.tables.rows))
    return entries


def _sorted(device: Device, entries: Entries, key_bits: int) -> Entries:
    """By row, and otherwise in the order of the indices."""
    keys, count, is_scaled = entries[0], len(entries[0]), entries[1] is not None
    sorting = plan(schedule.SORT, SortProblem(is_scaled), device, (count, key_bits))
    chosen: Any = sorting.schedule
    if device.target.is_cpu:
        bits, workers = ceil_div(key_bits, ceil_div(key_bits, chosen.bits)), layout.cpu_workers(device, keys)
    else:
        bits, workers = schedule.CUDA_DIGIT_BITS, min(ceil_div(count, chosen.tile), chosen.blocks * device.processors())
    spare, counts = _new_entries(keys, count, is_scaled), keys.new_empty((workers + 1) << bits, dtype=torch.int32)
    for shift in range(schedule.KEY_SHIFT, schedule.KEY_SHIFT + key_bits, bits):
        sorting.launch((*entries, *spare, counts), (count, shift, 1 << bits, workers))
        entries, spare = spare, entries
    return entries


def _allocate(grad: Tensor, indice_weights: Tensor | None, *rest: Any) -> Tensor:
    *arguments, size, _, dtype = rest
    _check(grad, indice_weights, Arguments(*arguments))
    return grad.new_empty(size, dtype=dtype)


def _run(device: Device, result: Tensor, grad: Tensor, indice_weights: Tensor | None, *rest: Any) -> None:
    *arguments, size, mean, dtype = rest
    bags = Arguments(*arguments).read(device.target, size, grad.shape)
    tables, is_used = bags.tables, bags.batch > 0 and len(bags.indices) > 0
    if tables.has_gaps or not is_used:
        result.zero_()
    if not is_used:
        return
    keys, scales = _sorted(device, _list_entries(device, bags, indice_weights, mean), tables.rows.bit_length())
    grad, row_offsets = grad.contiguous(), keys.new_empty(tables.rows + 1, dtype=torch.int32)
    uses, alignment = BagProblem("int64", "int32", scales is not None, False), alignment_of(device, tables, grad)
    problem = PoolProblem(uses, DTYPE_NAMES[grad.dtype], DTYPE_NAMES[dtype], True, tables.panels, alignment)
    scalars = len(tables.table_records), 0, 0, tables.rows, len(keys), 0
    pool(device, problem, grad, result, None, (tables.table_records, keys, row_offsets, scales), scalars, tables.widest)


def _allocate_products(grad: Tensor, host_weights: Tensor, *rest: Any) -> Tensor:
    arguments = Arguments(*rest[:-1])
    _check(grad, None, arguments)
    is_vector("host_weights", host_weights, checks.FLOATS)
    checks.is_beside("host_weights", host_weights, grad)
    is_double = torch.float64 in (grad.dtype, host_weights.dtype)
    return grad.new_empty(arguments.indices.shape, dtype=torch.float64 if is_double else torch.float32)


def _run_products(device: Device, result: Tensor, grad: Tensor, host_weights: Tensor, *rest: Any) -> None:
    *arguments, mean = rest
    bags = Arguments(*arguments).read(device.target, len(host_weights), grad.shape)
    if not bags.batch or not len(result):
        result.zero_()
        return
    grad, weights = grad.contiguous(), host_weights.contiguous()
    dtypes = DTYPE_NAMES[weights.dtype], DTYPE_NAMES[grad.dtype]
    problem = ProductProblem(bags.problem(False, mean), *dtypes, alignment_of(device, bags.tables, grad, weights))
    products = plan(schedule.PRODUCTS, problem, device, (bags.segments, len(result)))
    products.launch((result, weights, grad, *bags.tensors(None)), (*bags.scalars, bags.tables.rows))


SHARED_SCHEMA = "Tensor indices, Tensor offsets, Tensor weights_offsets, Tensor D_offsets, Tensor? kernel_mode"

backward_op = define(
    f"embedding_backward(Tensor grad, Tensor? indice_weights, {SHARED_SCHEMA}, SymInt size, bool mean,"
    " ScalarType dtype) -> Tensor",
    _allocate,
    _run,
    reference.backward,
    EMBEDDING,
    tags=capture.USES_THE_HOST,
)
products_op = define(
    f"embedding_products(Tensor grad, Tensor host_weights, {SHARED_SCHEMA}, bool mean) -> Tensor",
    _allocate_products,
    _run_products,
    reference.products,
    EMBEDDING,
    tags=capture.USES_THE_HOST,
)
