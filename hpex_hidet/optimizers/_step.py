"""One step of an optimizer. What it adds to the state waits here until the kernels have accepted the step."""

from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture

Group = dict[str, Any]
State = dict[str, Any]


@dataclass
class Counter:
    """A group's step count on its device, where the replays of a captured graph advance it without Python."""

    tensor: Tensor
    mirrored: int
    """What `group["step"]` was last set to. Anything else there was put by the user, and wins."""


def with_gradients(group: Group) -> tuple[list[Tensor], list[Tensor]]:
    """The group's parameters that have a gradient, and those gradients."""
    params = group["params"]
    grads = [param.grad for param in params]
    kept = [i for i, grad in enumerate(grads) if grad is not None]
    return (params, grads) if len(kept) == len(params) else ([params[i] for i in kept], [grads[i] for i in kept])


def columns(states: Sequence[State], *names: str) -> list[list[Tensor]]:
    return [[state[name] for state in states] for name in names]


def step_count(name: str, value: Any) -> int:
    """Checkpoints hold it as an integer, a float or a tensor."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if not isinstance(number, int | float) or not 0 <= number < 2**31 - 1 or number != int(number):
        raise ValueError(f"{name} must be a whole number from 0 to 2**31 - 2, got {value!r}")
    return int(number)


class Step:
    def __init__(self, state: MutableMapping[Tensor, State], counters: dict[int, Counter]) -> None:
        self._state, self._counters = state, counters
        self._new_states: dict[Tensor, State] = {}
        self._counted: list[tuple[int, Group, Counter]] = []
        self.is_first = False
        """Whether some state or counter is new, so that the step's kernels may not have run before."""

    def _making_state(self) -> AbstractContextManager[None]:
        self.is_first = True
        return capture.only_once("A first step", "each replay would reset the state: take one step before capturing")

    def states(self, params: Sequence[Tensor], key: str, new: Callable[[Tensor], State]) -> list[State]:
        """Each parameter's state, made by `new` if it lacks `key`."""
        states: list[Any] = list(map(self._state.get, params))
        for i, state in enumerate(states):
            if not state or state.get(key) is None:
                with self._making_state():
                    states[i] = self._new_states[params[i]] = self._new_states.get(params[i]) or new(params[i])
        return states

    def count(self, index: int, group: Group, device: torch.device) -> Tensor:
        """The steps that the group has done, on the device. `commit` adds one."""
        counter, done = self._counters.get(index), step_count("a group's step", group.get("step", 0))
        if counter is None or counter.mirrored != done or counter.tensor.device != device:
            with self._making_state():
                counter = Counter(torch.full((1,), done, dtype=torch.int32, device=device), done)
        self._counted.append((index, group, counter))
        return counter.tensor

    def commit(self) -> None:
        for param, state in self._new_states.items():
            self._state.setdefault(param, {}).update(state)
        if self._counted:
            torch._foreach_add_([counter.tensor for _, _, counter in self._counted], 1)
        for index, group, counter in self._counted:
            group["step"] = counter.mirrored = counter.mirrored + 1
            self._counters[index] = counter
