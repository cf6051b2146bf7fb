"""What a captured step took from its optimizer, which must still hold when it is replayed."""

from operator import is_
from typing import Any

from torch import Tensor
from torch.optim import Optimizer


def _is_fixed(value: object) -> bool:
    """Whether a replay keeps it: a number by its value, and a tensor by its address."""
    return all(map(_is_fixed, value)) if isinstance(value, tuple | list) else isinstance(value, int | float | Tensor)


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and (all(map(is_, old, new)) or all(map(_is_same, old, new)))
    return old is new or (not isinstance(old, Tensor) and not isinstance(new, Tensor) and old == new)


def _kept(value: Any) -> Any:
    return list(value) if isinstance(value, list) else value


class CapturedOptimizer:
    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._groups = [
            {name: _kept(value) for name, value in group.items() if name != "step" and _is_fixed(value)}
            for group in optimizer.param_groups
        ]
        self._states = [
            (param, {key: value for key, value in state.items() if isinstance(value, Tensor)})
            for param, state in optimizer.state.items()
            if isinstance(state, dict)
        ]

    def _change(self) -> str | None:
        groups, states = self._optimizer.param_groups, self._optimizer.state
        if len(groups) != len(self._groups):
            return "groups have changed: capture again"
        for captured, group in zip(self._groups, groups, strict=True):
            for name, old in captured.items():
                if _is_same(old, new := group.get(name)):
                    continue
                if name == "params":
                    return "parameters have changed: capture again"
                advice = (
                    "change the tensor in place" if isinstance(old, Tensor) else "give lr as a tensor on the device"
                )
                return f"{name} was captured as {old} and is now {new}: capture again, or {advice}"
        for param, tensors in self._states:
            if not all(map(is_, tensors.values(), map(states.get(param, {}).get, tensors))):
                return "state has been replaced, as by load_state_dict: capture again"
        return None

    def prepare_replay(self) -> None:
        if change := self._change():
            raise RuntimeError(f"{type(self._optimizer).__name__}'s {change}")
        if take_counts := getattr(self._optimizer, "_take_counts_set_by_user", None):  # which ours have
            take_counts()
