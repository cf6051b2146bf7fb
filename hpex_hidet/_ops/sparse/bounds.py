"""Checking, and repairing in place, the bags of indices that a lookup will take."""

import torch
from torch import Tensor

from _hpex_kernels.sparse.schedule import BOUNDS, Bounds
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops._core.arguments import Arguments, Written
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops.sparse import reference, small_calls
from hpex_hidet._ops.sparse.common import INDEX_NAMES, fits, is_vector, scan_workers, scratches
from hpex_hidet._ops.sparse.reference import FATAL, IGNORE, NONE, WARNING
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


class Check(Arguments):
    rows_per_table: Tensor
    indices: Written
    offsets: Written
    warning: Written
    check_mode: int  # functionalization passes arguments by name, and takes `mode` for its own


def _check(call: Check) -> None:
    rows_per_table, indices, offsets, warning, mode = call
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


def _run(device: Device, nothing: None, call: Check) -> None:
    rows_per_table, indices, offsets, warning, mode = call
    if mode == NONE:
        return
    if mode == FATAL and indices.is_cuda:
        capture.refuse("A fatal bounds check", "it waits for the device")
    bags, given = offsets.numel() - 1, (rows_per_table, indices, offsets)
    tables, batch = (rows_per_table.numel(), bags // rows_per_table.numel()) if bags else (0, 1)
    dense = dict(rows=rows_per_table.contiguous(), indices=indices.contiguous(), offsets=offsets.contiguous())
    faults = warning if mode == WARNING else torch.empty_like(warning)
    chosen = plan(BOUNDS, Bounds(*(INDEX_NAMES[tensor.dtype] for tensor in given)), device, (bags, indices.numel()))
    workers = scan_workers(chosen, bags)
    starts, partials = scratches(indices, tables + 1, workers)
    sizes = dict(tables=tables, batch=batch, size=indices.numel(), workers=workers)
    chosen.launch(**dense, faults=faults, starts=starts, partials=partials, repairs=mode != FATAL, **sizes)
    if mode == FATAL:
        if faults.item():
            reference.check_bags(*given)
        return
    for tensor, repaired in (indices, dense["indices"]), (offsets, dense["offsets"]):
        if repaired is not tensor:
            tensor.copy_(repaired)
    torch.autograd.graph.increment_version((indices, offsets, faults))


# It uses the host to raise, if the check is fatal.
op = Op("bounds_check", Check, _check, _run, reference.bounds_check, small_calls.BOUNDS, tags=capture.USES_THE_HOST)
