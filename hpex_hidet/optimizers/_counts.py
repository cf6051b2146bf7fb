"""Step counts: each parameter's own, and its group's."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime import sides

Group = dict[str, Any]
State = dict[str, Any]


def step_count(name: str, value: Any) -> int:
    """Checkpoints hold it as an integer, a float or a tensor, or in what `unreadable_by_torch` gives."""
    number = value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
    if isinstance(value, bytes) and (digits := value.partition(b" ")[0]).isdigit():
        number = int(digits)
    if not isinstance(number, int | float) or not 0 <= number < 2**31 - 1 or number != int(number):
        raise ValueError(f"{name} must be a whole number from 0 to 2**31 - 2, got {value!r}")
    return int(number)


def unreadable_by_torch(count: float, option: str) -> bytes:
    """Torch's loader checks no options, but it converts each count to a float, and its error quotes this one."""
    return f"{int(count)} steps with {option}, which only FusedAdamW can continue".encode()


def of_group(group: Group) -> int:
    return step_count("a group's step", group.get("step_t", group.get("step", 0)))


def of_parameter(state: State, group: Group) -> int:
    """Gaudi and format 1 count only in the group, and leave here nothing, or the integer 0. Ours is a float."""
    own = state.get("step", 0)
    return of_group(group) if isinstance(own, int) and own == 0 else step_count("step", own)


def for_a_template(count: float, group: Group, at_start: int) -> float:
    """A distributed checkpoint is loaded over a new optimizer's state dict, and what it lacks stays as it was there.

    So a new optimizer's counts, which are `at_start`, defer to the group's.
    """
    return 0 if count == at_start and count == of_group(group) else count


def furthest(group: Group, states: Sequence[State]) -> int:
    """A saved group's count. Torch keeps none, but carries along one that it once loaded."""
    return max([of_group(group), *(of_parameter(state, group) for state in states if state)])


class Counter:
    """A group's counts, in one tensor on its device, where the replays of a graph advance them without Python.

    Each parameter's `state["step"]` is a view of it, so that one addition counts a step of them all.
    """

    def __init__(self, group: Group, device: torch.device) -> None:
        self.mirrored = step_count("a group's step", group.get("step", 0))
        """What `group["step"]` was last set to. Anything else there was put by the user, and wins."""
        self.params = list(group["params"])
        self.tensor = torch.full((len(self.params) + 1,), self.mirrored, dtype=torch.int32, device=device)
        self.of_all_params = self.tensor[:-1]
        *self._cells, self.of_group = self.tensor.unbind()
        self._cell_by_id = dict(zip(map(id, self.params), self._cells, strict=True))
        self.has_counted = False

    def fits(self, group: Group, device: torch.device) -> bool:
        params = group["params"]
        is_same = len(params) == len(self.params) and all(map(operator.is_, params, self.params))
        return is_same and sides.is_same(self.tensor.device, device)

    def cells(self, params: Sequence[Tensor]) -> list[Tensor]:
        return self._cells if len(params) == len(self._cells) else [self._cell_by_id[id(param)] for param in params]

    def is_overruled(self, group: Group) -> bool:
        return step_count("a group's step", group.get("step", 0)) != self.mirrored

    def restart(self, group: Group) -> None:
        """Gives the group's count to all its parameters."""
        self.mirrored = step_count("a group's step", group.get("step", 0))
        self.tensor.fill_(self.mirrored)

    def catch_up(self, group: Group) -> None:
        """With a count that the user has set, or else with the replays of a captured step."""
        if self.is_overruled(group):
            self.restart(group)
        elif "step" in group:
            group["step"] = self.mirrored = int(self.of_group)
