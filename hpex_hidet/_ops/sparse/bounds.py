"""Checking, and repairing in place, the bags of indices that a lookup will take."""

import torch
from torch import Tensor

from _hpex_kernels.sparse.schedule import BOUNDS, Bounds
from hpex_hidet._ops import capture, checks
from hpex_hidet._ops.op import define
from hpex_hidet._ops.sparse import small_calls
from hpex_hidet._ops.sparse.common import INDEX_NAMES, fits, is_vector, scan_workers, scratches
from hpex_hidet._reference import sparse as reference
from hpex_hidet._reference.sparse import FATAL, IGNORE, NONE, WARNING
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


def _check(rows_per_table: Tensor, indices: Tensor, offsets: Tensor, warning: Tensor, mode: int) -> None:
    for name, tensor in (("rows_per_table", rows_per_table), ("indices", indices), ("offsets", offsets)):
        is_vector(name, tensor, indices)
        fits(name, tensor.numel())
    checks.has_dtype("warning", warning, (torch.int64,))
    checks.is_beside("warning", warning, indices)
    if warning.numel() != 1:
        raise ValueError(f"warning must have one element, got shape {list(warning.shape)}")
    tables, bags = rows_per_table.numel(), offsets.numel() - 1
    if bags < 0 or (bags % tables if tables else bags) != 0:
        raise ValueError(f"offsets must have T * B + 1 elements for the T = {tables} tables, got {bags + 1}")
    if mode in (WARNING, IGNORE):
        for name, tensor in (("indices", indices), ("offsets", offsets)):
            if tensor.stride(0) == 0 and tensor.numel() > 1:
                raise ValueError(f"{name} is repaired in place, so it must not be broadcast")


def _run(
    device: Device, _: None, rows_per_table: Tensor, indices: Tensor, offsets: Tensor, warning: Tensor, mode: int
) -> None:
    if mode == NONE:
        return
    if mode == FATAL and indices.is_cuda:
        capture.refuse("A fatal bounds check", "it waits for the device")
    bags, given = offsets.numel() - 1, (rows_per_table, indices, offsets)
    tables, batch = (rows_per_table.numel(), bags // rows_per_table.numel()) if bags else (0, 1)
    dense, faults = [tensor.contiguous() for tensor in given], warning if mode == WARNING else torch.empty_like(warning)
    chosen = plan(BOUNDS, Bounds(*(INDEX_NAMES[tensor.dtype] for tensor in given)), device, (bags, indices.numel()))
    workers = scan_workers(chosen, bags)
    chosen.launch(
        (*dense, faults, *scratches(indices, tables + 1, workers)),
        (tables, batch, indices.numel(), mode != FATAL, workers),
    )
    if mode == FATAL:
        if faults.item():
            reference.check_bags(*given)
        return
    for tensor, repaired in zip(given[1:], dense[1:], strict=True):
        if repaired is not tensor:
            tensor.copy_(repaired)
    torch.autograd.graph.increment_version((indices, offsets, faults))


op = define(
    # Functionalization passes arguments by name, and takes `mode` for its own.
    "bounds_check(Tensor rows_per_table, Tensor(a!) indices, Tensor(b!) offsets, Tensor(c!) warning, int check_mode)"
    " -> ()",
    _check,
    _run,
    reference.bounds_check,
    small_calls.BOUNDS,
    tags=capture.USES_THE_HOST,  # to raise, if the check is fatal
)
