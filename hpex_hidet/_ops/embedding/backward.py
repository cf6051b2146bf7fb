"""The gradients of a lookup. Neither reports bad indices or offsets, which give none."""

from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.embedding import schedule
from _hpex_kernels.embedding.schedule import BagProblem, PoolProblem, ProductProblem, SortProblem
from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops._core import capture, checks, layout
from hpex_hidet._ops._core.arguments import Arguments, Size
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops.embedding import reference
from hpex_hidet._ops.embedding.bags import Bags, Layout, alignment_of, is_vector
from hpex_hidet._ops.embedding.pool import pool
from hpex_hidet._ops.embedding.small_calls import EMBEDDING
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

Entries = tuple[Tensor, Tensor | None]
"""For each use of a row: which row and which piece of the gradient, and what that piece is multiplied by."""


class Backward(Arguments):
    grad: Tensor
    indice_weights: Tensor | None
    indices: Tensor
    offsets: Tensor
    weights_offsets: Tensor
    D_offsets: Tensor
    kernel_mode: Tensor | None
    size: Size
    mean: bool
    dtype: torch.dtype


class Products(Arguments):
    grad: Tensor
    host_weights: Tensor
    indices: Tensor
    offsets: Tensor
    weights_offsets: Tensor
    D_offsets: Tensor
    kernel_mode: Tensor | None
    mean: bool


def _check(call: Backward | Products, indice_weights: Tensor | None) -> None:
    checks.has_rows("grad", grad := call.grad)
    checks.has_shape("grad", grad, (Layout.of(call).check(grad, indice_weights), grad.shape[-1]))


def _new_entries(like: Tensor, count: int, is_scaled: bool) -> Entries:
    return like.new_empty(count, dtype=torch.int64), like.new_empty(count, dtype=torch.float32) if is_scaled else None


def _list_entries(device: Device, bags: Bags, indice_weights: Tensor | None, mean: bool) -> Entries:
    problem, count = bags.problem(indice_weights is not None, mean), len(bags.indices)
    entries = _new_entries(bags.indices, count + bags.tables.singles * bags.batch, problem.weighted or mean)
    listing = plan(schedule.ENTRIES, problem, device, (bags.segments, count))
    listing.launch(own=entries, rows=bags.tables.rows, **bags.parameters(indice_weights))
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
        tensors = dict(entries=entries[0], scales=entries[1], sorted_entries=spare[0], sorted_scales=spare[1])
        sorting.launch(**tensors, counts=counts, total=count, shift=shift, digits=1 << bits, workers=workers)
        entries, spare = spare, entries
    return entries


def _allocate(call: Backward) -> Tensor:
    _check(call, call.indice_weights)
    return call.grad.new_empty(call.size, dtype=call.dtype)


def _run(device: Device, result: Tensor, call: Backward) -> None:
    bags = Layout.of(call).read(device.target, call.size, call.grad.shape)
    tables, is_used = bags.tables, bags.batch > 0 and len(bags.indices) > 0
    if tables.has_gaps or not is_used:
        result.zero_()
    if not is_used:
        return
    keys, scales = _sorted(
        device, _list_entries(device, bags, call.indice_weights, call.mean), tables.rows.bit_length()
    )
    grad, row_offsets = call.grad.contiguous(), keys.new_empty(tables.rows + 1, dtype=torch.int32)
    uses, alignment = BagProblem("int64", "int32", scales is not None, False), alignment_of(device, tables, grad)
    problem = PoolProblem(uses, DTYPE_NAMES[grad.dtype], DTYPE_NAMES[call.dtype], True, tables.panels, alignment)
    by_row = dict(records=tables.table_records, indices=keys, offsets=row_offsets, scales=scales)
    sizes = dict(
        tables=len(tables.table_records), singles=0, batch=0, segments=tables.rows, positions=len(keys), pitch=0
    )
    pool(device, problem, grad, result, None, by_row | sizes, tables.widest)


def _allocate_products(call: Products) -> Tensor:
    _check(call, None)
    is_vector("host_weights", call.host_weights, checks.FLOATS)
    checks.is_beside("host_weights", call.host_weights, call.grad)
    is_double = torch.float64 in (call.grad.dtype, call.host_weights.dtype)
    return call.grad.new_empty(call.indices.shape, dtype=torch.float64 if is_double else torch.float32)


def _run_products(device: Device, result: Tensor, call: Products) -> None:
    bags = Layout.of(call).read(device.target, len(call.host_weights), call.grad.shape)
    if not bags.batch or not len(result):
        result.zero_()
        return
    grad, weights = call.grad.contiguous(), call.host_weights.contiguous()
    dtypes = DTYPE_NAMES[weights.dtype], DTYPE_NAMES[grad.dtype]
    problem = ProductProblem(bags.problem(False, call.mean), *dtypes, alignment_of(device, bags.tables, grad, weights))
    products = plan(schedule.PRODUCTS, problem, device, (bags.segments, len(result)))
    products.launch(own=(result, weights, grad), rows=bags.tables.rows, **bags.parameters(None))


_TAGS = capture.USES_THE_HOST
backward_op = Op("embedding_backward", Backward, _allocate, _run, reference.backward, EMBEDDING, tags=_TAGS)
products_op = Op(
    "embedding_products", Products, _allocate_products, _run_products, reference.products, EMBEDDING, tags=_TAGS
)
