"""The two moves of delayed scaling, on the state that the kernels' `schedule.py` describes.

Like batch norm's statistics, the state changes with no new version. Nothing saves it for backward but an HPU graph,
which would otherwise refuse a backward pass that comes after another forward pass.
"""

import torch
from torch import Tensor

from _hpex_kernels.delayed_scaling.schedule import AT_ONCE, RECORD, UPDATE, Problem
from hpex_hidet._ops import checks
from hpex_hidet._ops.family import Family, Maker, Named
from hpex_hidet._ops.op import Launch, define
from hpex_hidet._reference import delayed_scaling as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

MOST_MARGIN = 256
"""In either direction. That is past all of float32's exponents."""


def _check_dense(name: str, tensor: Tensor, dtype: torch.dtype, shape: tuple[int, ...], beside: Tensor) -> None:
    checks.has_dtype(name, tensor, (dtype,))
    checks.has_shape(name, tensor, shape)
    checks.is_beside(name, tensor, beside)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")


def _check_state(history: Tensor, newest: Tensor, progress: Tensor) -> None:
    if history.dim() != 2 or not history.shape[1] or max(history.shape) > checks.MAX_EXTENT:
        raise ValueError(f"history must have up to 2**30 rows of 1 to 2**30 amaxes, got shape {list(history.shape)}")
    _check_dense("history", history, torch.float32, history.shape, history)
    _check_dense("newest", newest, torch.int32, history.shape[:1], history)
    _check_dense("progress", progress, torch.int64, (2,), history)


def _allocate_update(
    scales: Tensor,
    progress: Tensor,
    history: Tensor,
    newest: Tensor,
    forward_slots: int,
    forward_limit: float,
    backward_limit: float,
    margin: int,
    interval: int,
    source: int,
) -> Tensor:
    _check_state(history, newest, progress)
    _check_dense("scales", scales, torch.float32, (2, history.shape[0]), history)
    if interval < 1:
        raise ValueError(f"interval must be at least 1, got {interval}")
    if abs(margin) > MOST_MARGIN:
        raise ValueError(f"margin must be from {-MOST_MARGIN} to {MOST_MARGIN}, got {margin}")
    return torch.empty_like(scales)


def _update(
    device: Device, used: Tensor, scales: Tensor, progress: Tensor, history: Tensor, newest: Tensor, *settings: float
) -> Launch:
    chosen = plan(UPDATE, Problem(), device, history.shape)
    return Launch(chosen, (scales, progress, history, newest, used), (*history.shape, *settings))


def _check_record(
    history: Tensor, newest: Tensor, progress: Tensor, amaxes: Tensor, first: int, count: int, due: int
) -> None:
    _check_state(history, newest, progress)
    _check_dense("amaxes", amaxes, torch.float32, (amaxes.numel(),), history)
    if not 0 <= first <= first + count <= history.shape[0]:
        raise ValueError(f"first and count must name some of the {history.shape[0]} slots, got {first} and {count}")
    if not amaxes.numel() or count % amaxes.numel():
        raise ValueError(f"count must be a multiple of the {amaxes.numel()} amaxes, got {count}")


def _record(
    device: Device, nothing: None, history: Tensor, newest: Tensor, progress: Tensor, amaxes: Tensor, *settings: int
) -> None:
    scalars = history.shape[1], amaxes.numel(), *settings
    plan(RECORD, Problem(), device, history.shape).launch((history, newest, progress, amaxes), scalars)


def _small_call(call: Named, make: Maker) -> Named:
    """The state is small as it is. The scales are due."""
    reals = [name for name in ("scales", "history", "amaxes") if name in call]
    small = {name: make.tensor(call[name], call[name].shape, make.between(0.5, 4)) for name in reals}
    newest = make.tensor(call["newest"], call["newest"].shape, make.integers(0, call["history"].shape[1]))
    return small | {"newest": newest, "progress": torch.tensor([3, AT_ONCE])}


_FAMILY = Family("delayed_scaling", _small_call)

update_op = define(
    "update_scales(Tensor(a!) scales, Tensor(b!) progress, Tensor history, Tensor newest, int forward_slots, "
    "float forward_limit, float backward_limit, int margin, int interval, int source) -> Tensor",
    _allocate_update,
    _update,
    reference.update_,
    _FAMILY,
)
"""Counts a step, computes the scales anew if that is due, and returns a copy of them for the step to keep."""

record_op = define(
    "record_amaxes(Tensor(a!) history, Tensor(b!) newest, Tensor(c!) progress, Tensor amaxes, int first, int count, "
    "int due) -> ()",
    _check_record,
    _record,
    reference.record_,
    _FAMILY,
)
"""Appends to `count` slots from `first` on. The amaxes repeat, so that two formats can share one measurement."""
