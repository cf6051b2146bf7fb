"""The state dict's format, and the checks that one fits an optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.multi_tensor import shards
from hpex_hidet.optimizers._step import Group, State, step_count

FORMAT_KEY, FORMAT = "hpex_hidet_format", 1
"""Beside `state` and `param_groups`, where torch and Gaudi ignore it. Format 1 is Gaudi's layout, so theirs is too."""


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
    dtype = param.dtype if tensor.dtype is torch.float64 else tensor.dtype
    return torch.empty_like(param, dtype=dtype).copy_(tensor.detach())


def steps_done(group: Group, key: str, states: Sequence[State]) -> int:
    """Gaudi counts in the group. Torch counts for each parameter, and then the furthest stands for the group.

    Torch also carries along a group's count that it once loaded, so its own comes first.
    """
    furthest = max((step_count("step", state["step"]) for state in states if "step" in state), default=0)
    return furthest or step_count(key, group.get(key, 0))


def momentum_state(param: Tensor, saved: State) -> State:
    if "momentum_buffer" in saved and saved["momentum_buffer"] is None:
        return {"momentum_buffer": None}
    return {"momentum_buffer": tensor_like(param, saved, "momentum_buffer")}
