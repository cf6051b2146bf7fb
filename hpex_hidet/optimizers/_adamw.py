"""Gaudi's AdamW, with moments in any dtype, for both classes named FusedAdamW."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.multi_tensor import Batch
from hpex_hidet._ops.multi_tensor.reference import scale_for
from hpex_hidet.optimizers import _checkpoint
from hpex_hidet.optimizers._step import Rows, State, wide_dtype

MomentsDtype = torch.dtype | tuple[torch.dtype, torch.dtype] | None

_MOMENTS, _SCALES = ("exp_avg", "exp_avg_sq"), ("exp_avg_scale", "exp_avg_sq_scale")
_CEILINGS = {torch.float8_e4m3fn: 240.0, torch.float8_e5m2: 57344.0}  # Gaudi 2's largest values
_FLOORS = {240.0: 2.0**-9, 57344.0: 2.0**-16}  # the smallest positive value of the format with each ceiling
_DTYPES = (*checks.FLOATS, *_CEILINGS)


def check_moments_dtype(value: object) -> None:
    pair = value if isinstance(value, tuple) else (value, value)
    if value is not None and (len(pair) != 2 or not all(dtype in _DTYPES for dtype in pair)):
        names = ", ".join(map(str, _DTYPES))
        raise ValueError(f"moments_dtype must be None, one of {names}, or a tuple of two; got {value!r}")


def _pair(chosen: MomentsDtype, otherwise: Sequence[torch.dtype]) -> Sequence[torch.dtype]:
    return otherwise if chosen is None else chosen if isinstance(chosen, tuple) else (chosen, chosen)


def _unit_scale(param: Tensor) -> Tensor:
    dtype = torch.float32 if param.dtype is torch.float16 else param.dtype  # a scale can be far beyond float16
    return torch.ones(1, dtype=dtype, device=param.device)


def new_moments(param: Tensor, moments_dtype: MomentsDtype) -> State:
    checks.has_dtype("each parameter", param)
    dtypes = _pair(moments_dtype, [wide_dtype(param)] * 2)
    state = {name: torch.zeros_like(param, dtype=dtype) for name, dtype in zip(_MOMENTS, dtypes, strict=True)}
    if any(dtype in _CEILINGS for dtype in dtypes):
        state |= {name: _unit_scale(param) for name in _SCALES}
    return state


def _loaded_scale(param: Tensor, saved: State, name: str, required: bool) -> Tensor:
    scale = _unit_scale(param)
    if required or name in saved:
        value = _checkpoint.entry(saved, name)
        if not isinstance(value, Tensor) or value.numel() != 1 or not 0 < float(value) < torch.inf:
            raise ValueError(f"{name} must be a tensor of one positive, finite number, got {value!r}")
        scale.fill_(float(value))
    return scale


def _converted(moment: Tensor, scale: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    value, scale = moment.to(torch.float64 if dtype is torch.float64 else torch.float32) / float(scale), scale.fill_(1)
    if dtype in _CEILINGS and value.numel():
        peak = value.abs().max()
        scale = scale_for(peak.full_tensor() if hasattr(peak, "full_tensor") else peak, _CEILINGS[dtype], scale)
    return (value * float(scale)).to(dtype), scale


def loaded_moments(param: Tensor, saved: State, moments_dtype: MomentsDtype) -> State:
    """FP8 moments stay so and others are wide, unless the optimizer asks for other dtypes."""
    moments = [_checkpoint.tensor_like(param, saved, name, _DTYPES) for name in _MOMENTS]
    dtypes, state = _pair(moments_dtype, [m.dtype if m.dtype in _CEILINGS else wide_dtype(param) for m in moments]), {}
    for name, scale_name, moment, dtype in zip(_MOMENTS, _SCALES, moments, dtypes, strict=True):
        scale = _loaded_scale(param, saved, scale_name, required=moment.dtype in _CEILINGS)
        # After a load on Gaudi, fp8 moments are in the parameter's dtype and still carry their scale.
        is_ready = moment.dtype is dtype and (dtype in _CEILINGS or float(scale) == 1)
        state[name], state[scale_name] = (moment, scale) if is_ready else _converted(moment, scale, dtype)
    is_scaled = any(dtype in _CEILINGS for dtype in dtypes)
    return {name: state[name] for name in (*_MOMENTS, *(_SCALES if is_scaled else ()))}


class Update(NamedTuple):
    """Parameters that share their hyperparameters."""

    rows: Rows
    settings: dict[str, float]
    lr: float | Tensor
    steps_done: Tensor

    def batch(self, rule: str, tensors: Sequence[Sequence[Tensor]], given: Tensor | None = None) -> Batch:
        return Batch(rule, tensors, self.settings, self.lr, self.steps_done, given)


def _range_settings(ceilings: tuple[float, ...]) -> dict[str, float]:
    if not ceilings:
        return {}
    return {"ceiling1": ceilings[0], "ceiling2": ceilings[1], "floor2": _FLOORS.get(ceilings[1], 0.0)}


def _by_ceilings(update: Update) -> list[Update]:
    """Splits off the rows with scaled moments, whose settings gain the ceilings. A ceiling of 0 keeps the scale."""
    if not any(_SCALES[0] in state for state in update.rows.states):
        return [update]
    kinds: dict[tuple[float, ...], list[int]] = {}
    for row, state in enumerate(update.rows.states):
        ceilings = tuple([_CEILINGS.get(state[name].dtype, 0.0) for name in _MOMENTS if _SCALES[0] in state])
        kinds.setdefault(ceilings, []).append(row)
    parts = []
    for ceilings, numbers in kinds.items():
        part = update._replace(settings=update.settings | _range_settings(ceilings))
        if len(kinds) > 1:
            steps_done = torch.stack([update.steps_done[number] for number in numbers])
            part = part._replace(rows=update.rows.only(numbers), steps_done=steps_done)
        parts.append(part)
    return parts


def apply(updates: Sequence[Update]) -> None:
    """A scale follows from the peak of the new moment, so scaled moments take a pass that finds it first."""
    batches, scaled = [], []
    for update in (part for whole in updates for part in _by_ceilings(whole)):
        rows = update.rows
        inputs = [*rows.columns(*_MOMENTS), rows.grads]
        if "ceiling1" in update.settings:
            scaled.append((update, inputs, rows.columns(*_SCALES)))
        else:
            batches.append(rows.without_loss(update.batch("adamw", [rows.params, *inputs])))
    peaks = multi_tensor.measure([u.batch("moment_peaks", [*inputs, *scales]) for u, inputs, scales in scaled])
    for (update, inputs, scales), given in zip(scaled, peaks, strict=True):
        rows = update.rows
        batches.append(rows.without_loss(update.batch("scaled_adamw", [rows.params, *inputs, *scales], given)))
        batches.append(update.batch("rescale", scales, given))
    multi_tensor.apply(batches)
