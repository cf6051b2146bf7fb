"""The state dict's format, and the checks that one fits an optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.multi_tensor import shards
from hpex_hidet.optimizers._step import Group, State, new_remainder, wide_dtype

FORMAT_KEY, FORMAT = "hpex_hidet_format", 2
"""Beside `state` and `param_groups`. Format 1 is Gaudi's layout, and 2 adds each parameter's step count and remainder.

Torch's distributed checkpoints drop this key, so the loader tells the formats apart by what a state holds.
"""


def check_layout(saved: Mapping[str, Any], groups: Sequence[Group]) -> None:
    if (version := saved.get(FORMAT_KEY, 1)) not in range(1, FORMAT + 1):
        raise ValueError(f"the state dict has format {version!r}, and this release reads up to {FORMAT}; upgrade it")
    if not isinstance(saved.get("state"), Mapping) or not isinstance(saved.get("param_groups"), Sequence):
        raise ValueError(f"the state dict must have `state` and `param_groups`, got the keys {list(saved)}")
    if not all(isinstance(g, Mapping) and isinstance(g.get("params"), Sequence) for g in saved["param_groups"]):
        raise ValueError("each of the state dict's `param_groups` must be a dict with a list of `params`")
    if not all(isinstance(state, Mapping) for key, state in saved["state"].items() if isinstance(key, int)):
        raise ValueError("each parameter's state must be a dict")
    expected, found = ([len(group["params"]) for group in each] for each in (groups, saved["param_groups"]))
    if expected != found:
        raise ValueError(f"the state dict's groups must have {expected} parameters, got {found}")


def check_decay_is_decoupled(kind: str, group: Group) -> None:
    if group["weight_decay"] and not group.get("decoupled_weight_decay", True):
        raise ValueError(f"the state dict has decoupled_weight_decay=False, as Adam's does, and {kind} decouples it")


def entry(saved: State, key: str) -> Any:
    if saved.get(key) is None:
        raise ValueError(f"it must have {key}, got the keys {list(saved)}")
    return saved[key]


def tensor_like(param: Tensor, saved: State, key: str, dtypes: tuple[torch.dtype, ...] = checks.FLOATS) -> Tensor:
    """A copy beside the parameter. It keeps its dtype, where torch would round it to the parameter's."""
    tensor: Tensor = entry(saved, key)
    checks.is_tensor(key, tensor)
    checks.has_dtype(key, tensor, (param.dtype,) if param.is_complex() else dtypes)
    checks.has_shape(key, tensor, param.shape)
    shards.check_alike(key, tensor, param)
    dtype = wide_dtype(param) if tensor.dtype is torch.float64 else tensor.dtype
    return torch.empty_like(param, dtype=dtype).copy_(tensor.detach())


def wide_tensors(param: Tensor, saved: State, *keys: str) -> State:
    if "exp_avg_scale" in saved:
        raise ValueError("it has FP8 moments, and only FusedAdamW has the option moments_dtype")
    return {key: tensor_like(param, saved, key).to(wide_dtype(param)) for key in keys}


def remainder(param: Tensor, saved: State) -> State:
    """One that has been through torch's optimizer was rounded to the parameter's dtype there, and is out of date."""
    state, exact = new_remainder(param), (torch.int16, torch.float32)
    if state and getattr(saved.get("remainder"), "dtype", None) in exact:
        return {"remainder": tensor_like(param, saved, "remainder", exact).to(torch.int16)}
    return state


def momentum_state(param: Tensor, saved: State) -> State:
    if saved.keys() <= {"remainder", "momentum_buffer"} and saved.get("momentum_buffer") is None:
        return dict.fromkeys(saved.keys() - {"remainder"})
    return wide_tensors(param, saved, "momentum_buffer")


def _form(value: object) -> tuple[object, ...] | None:
    return (value.shape, value.dtype, value.device) if isinstance(value, Tensor) else None


def copy_in_place(old: Mapping[str, Any], new: dict[str, Any]) -> None:
    """Moves each of the new tensors into the old one's memory, if it fits there."""
    for key, value in new.items():
        if isinstance(value, Tensor) and _form(old.get(key)) == _form(value):
            new[key] = old[key].copy_(value)
