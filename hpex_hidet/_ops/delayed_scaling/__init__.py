"""The two moves of delayed scaling, on the state that the kernels' `schedule.py` describes.

Like batch norm's statistics, the state changes with no new version. Nothing saves it for backward but an HPU graph,
which would otherwise refuse a backward pass that comes after another forward pass.
"""

import torch
from torch import Tensor

from _hpex_kernels.delayed_scaling.schedule import AT_ONCE, RECORD, UPDATE, Problem
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.arguments import Arguments, Written
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Repeat
from hpex_hidet._ops.delayed_scaling import reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

MOST_MARGIN = 256
"""In either direction. That is past all of float32's exponents."""


class Update(Arguments):
    scales: Written
    progress: Written
    history: Tensor
    newest: Tensor
    forward_slots: int
    forward_limit: float
    backward_limit: float
    margin: int
    interval: int
    source: int


class Record(Arguments):
    history: Written
    newest: Written
    progress: Written
    amaxes: Tensor
    first: int
    count: int
    due: int


def _check_dense(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], beside: Tensor) -> None:
    checks.has_dtype(name, tensor, (dtype,))
    checks.has_shape(name, tensor, shape)
    checks.is_beside(name, tensor, beside)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")


def _check_state(call: Update | Record) -> None:
    history = call.history
    if history.dim() != 2 or not history.shape[1] or max(history.shape) > checks.MAX_EXTENT:
        raise ValueError(f"history must have up to 2**30 rows of 1 to 2**30 amaxes, got shape {list(history.shape)}")
    _check_dense("history", history, torch.float32, history.shape, history)
    _check_dense("newest", call.newest, torch.int32, history.shape[:1], history)
    _check_dense("progress", call.progress, torch.int64, (2,), history)


def _allocate_update(call: Update) -> Tensor:
    _check_state(call)
    _check_dense("scales", call.scales, torch.float32, (2, call.history.shape[0]), call.history)
    if call.interval < 1:
        raise ValueError(f"interval must be at least 1, got {call.interval}")
    if abs(call.margin) > MOST_MARGIN:
        raise ValueError(f"margin must be from {-MOST_MARGIN} to {MOST_MARGIN}, got {call.margin}")
    return torch.empty_like(call.scales)


def _update(device: Device, used: Tensor, call: Update) -> Repeat:
    slots, length = call.history.shape
    chosen = plan(UPDATE, Problem(), device, (slots, length))
    return Repeat(chosen.launch(**vars(call), used=used, slots=slots, length=length))


def _check_record(call: Record) -> None:
    _check_state(call)
    slots, measured, first, count = call.history.shape[0], call.amaxes.numel(), call.first, call.count
    _check_dense("amaxes", call.amaxes, torch.float32, (measured,), call.history)
    if not 0 <= first <= first + count <= slots:
        raise ValueError(f"first and count must name some of the {slots} slots, got {first} and {count}")
    if not measured or count % measured:
        raise ValueError(f"count must be a multiple of the {measured} amaxes, got {count}")


def _record(device: Device, nothing: None, call: Record) -> Repeat:
    chosen = plan(RECORD, Problem(), device, call.history.shape)
    return Repeat(chosen.launch(**vars(call), length=call.history.shape[1], measured=call.amaxes.numel()))


def _small_call(call: Named, make: Maker) -> Named:
    """The state is small as it is. The scales are due."""
    reals = [name for name in ("scales", "history", "amaxes") if name in call]
    small = {name: make.tensor(call[name], call[name].shape, make.between(0.5, 4)) for name in reals}
    newest = make.tensor(call["newest"], call["newest"].shape, make.integers(0, call["history"].shape[1]))
    return small | {"newest": newest, "progress": torch.tensor([3, AT_ONCE])}


_FAMILY = Family("delayed_scaling", _small_call)

update_op = Op("update_scales", Update, _allocate_update, _update, reference.update_, _FAMILY)
"""Counts a step, computes the scales anew if that is due, and returns a copy of them for the step to keep."""

record_op = Op("record_amaxes", Record, _check_record, _record, reference.record_, _FAMILY)
"""Appends to `count` slots from `first` on. The amaxes repeat, so that two formats can share one measurement."""
