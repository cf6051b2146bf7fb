"""One step of an optimizer. What it adds to the state waits here until the kernels have accepted the step."""

import operator
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture
from hpex_hidet._ops.multi_tensor import Batch, remainders
from hpex_hidet._ops.multi_tensor.remainders import NARROW
from hpex_hidet.optimizers import _counts
from hpex_hidet.optimizers._counts import Counter, Group, State

__all__ = ["Group", "Rows", "State", "Step", "new_remainder", "wide_dtype", "wide_zeros", "with_gradients"]

_dtype = operator.attrgetter("dtype")


def wide_dtype(param: Tensor) -> torch.dtype:
    """That of a parameter's state. 16 bits are too few to follow a slow average."""
    return torch.float32 if param.dtype in NARROW else param.dtype


def wide_zeros(param: Tensor) -> Tensor:
    return torch.zeros_like(param, dtype=wide_dtype(param))


def new_remainder(param: Tensor) -> State:
    return {"remainder": remainders.new(param)} if param.dtype in NARROW else {}


def with_gradients(group: Group) -> tuple[list[Tensor], list[Tensor]]:
    """The group's parameters that have a gradient, and those gradients."""
    params = group["params"]
    grads = [param.grad for param in params]
    kept = [i for i, grad in enumerate(grads) if grad is not None]
    return (params, grads) if len(kept) == len(params) else ([params[i] for i in kept], [grads[i] for i in kept])


class Rows(NamedTuple):
    """Parameters of one group, of which all have 16 bits or none has."""

    params: Sequence[Tensor]
    grads: Sequence[Tensor]
    states: Sequence[State]

    def columns(self, *names: str) -> list[list[Tensor]]:
        return [[state[name] for state in self.states] for name in names]

    def only(self, numbers: Sequence[int]) -> "Rows":
        columns: list[Any] = [[column[number] for number in numbers] for column in self]
        return Rows(*columns)

    def without_loss(self, batch: Batch) -> Batch:
        """The batch that updates these parameters, with their remainders if they have any."""
        return batch.with_remainders(*self.columns("remainder")) if self.params[0].dtype in NARROW else batch


def _by_width(rows: Rows) -> list[Rows]:
    dtypes = set(map(_dtype, rows.params))
    if dtypes <= NARROW or not dtypes & NARROW:
        return [rows] if dtypes else []
    is_narrow = [param.dtype in NARROW for param in rows.params]
    return [rows.only([i for i, found in enumerate(is_narrow) if found is wanted]) for wanted in (False, True)]


class Step:
    def __init__(
        self,
        state: MutableMapping[Tensor, State],
        counters: dict[int, Counter],
        widened: Callable[[Tensor, State], State],
    ) -> None:
        """`widened` makes over the state of a 16-bit parameter that has no remainder, as after a cast."""
        self._state, self._counters, self._widened = state, counters, widened
        self._new_states: dict[Tensor, State] = {}
        self._counted: dict[int, tuple[Group, Counter, list[Tensor]]] = {}
        self.advanced: list[Tensor] = []
        """Further counts, to which `commit` adds one."""
        self.is_first = False
        """Whether some state or counter is new, so that the step's kernels may not have run before."""

    def _making_state(self) -> AbstractContextManager[None]:
        self.is_first = True
        return capture.only_once("A first step", "each replay would reset the state: take one step before capturing")

    def _completed(self, param: Tensor, state: State, key: str | None, new: Callable[[Tensor], State]) -> State:
        if key and state.get(key) is None:
            state = state | new(param)
        elif key:
            state = state | self._widened(param, state)
        return state if "remainder" in state else state | new_remainder(param)

    def rows(
        self,
        params: Sequence[Tensor],
        grads: Sequence[Tensor],
        key: str | None = None,
        new: Callable[[Tensor], State] = lambda param: {},
    ) -> list[Rows]:
        """With each parameter's state, which is made by `new` if it lacks `key`."""
        parts: list[Any] = _by_width(Rows(params, grads, [self._state.get(param) or {} for param in params]))
        for part in parts:
            is_narrow = part.params[0].dtype in NARROW
            for i, state in enumerate(part.states):
                if (key and state.get(key) is None) or (is_narrow and "remainder" not in state):
                    param = part.params[i]
                    with self._making_state():
                        state = self._new_states.get(param) or self._completed(param, state, key, new)
                    part.states[i] = self._new_states[param] = state
        return parts

    def set_later(self, param: Tensor, key: str, value: object) -> None:
        self._new_states.setdefault(param, {})[key] = value

    def counter(self, index: int, group: Group, device: torch.device) -> Counter:
        """`commit` counts a step of the group."""
        if index not in self._counted:
            counter = self._counters.get(index)
            if counter and counter.is_overruled(group):
                with self._making_state():
                    counter.restart(group)
            if not (counter and counter.fits(group, device)):
                with self._making_state():
                    if counter:
                        counter.catch_up(group)
                    counter = Counter(group, device)
            self.is_first |= not counter.has_counted
            self._counted[index] = group, counter, []
        return self._counted[index][1]

    def counts(self, index: int, group: Group, rows: Rows) -> Tensor:
        """The steps that each parameter has done, on the device. `commit` adds one."""
        counter = self.counter(index, group, rows.params[0].device)
        cells = counter.cells(rows.params)
        for param, state, cell in zip(rows.params, rows.states, cells, strict=True):
            if state.get("step") is not cell:
                with self._making_state():
                    cell.fill_(_counts.of_parameter(state, group))
                self.set_later(param, "step", cell)
        self._counted[index][2].extend(cells)
        return counter.of_all_params if len(cells) == len(counter.params) else torch.stack(cells)

    def commit(self) -> None:
        for param, state in self._new_states.items():
            self._state.setdefault(param, {}).update(state)
        for index, (group, counter, cells) in self._counted.items():
            self.advanced += [counter.tensor] if len(cells) == len(counter.params) else [*cells, counter.of_group]
            if "step_t" not in group:  # where Adagrad has it
                group["step"] = counter.mirrored = counter.mirrored + 1
            self._counters[index], counter.has_counted = counter, True
        if self.advanced:
            torch._foreach_add_(self.advanced, 1)
