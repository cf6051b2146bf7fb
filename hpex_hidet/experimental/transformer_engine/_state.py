"""A module's scales and amaxes. Its three entries lie side by side in one set of tensors, so one launch serves all."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture, checks
from hpex_hidet.experimental.transformer_engine.recipe import Format
from hpex_hidet.experimental.transformer_engine.utils import FP8TensorMeta

FIELDS = "scale", "scale_inv", "amax_history", "amax_history_index"


class Slots(NamedTuple):
    """How many tensors a module casts in each pass."""

    forward: int
    backward: int

    def of(self, entry: str) -> slice:
        """The entry "hybrid" has the scales of the forward tensors' e5m2 copies."""
        start = ("fwd", "hybrid", "bwd").index(entry) * self.forward
        return slice(start, start + (self.backward if entry == "bwd" else self.forward))

    @property
    def total(self) -> int:
        return 2 * self.forward + self.backward


def entries_of(format: Format | None) -> tuple[str, ...]:
    return ("fwd", "bwd", "hybrid") if format is Format.HYBRID else ("fwd", "bwd")


@contextmanager
def lasting() -> Iterator[None]:
    """For making state: no replay makes it again, and it outlives inference mode."""
    with capture.only_once("Making FP8 scaling state", "replays would reset it"), torch.inference_mode(False):
        yield


class State(NamedTuple):
    """The kernels' `schedule.py` describes these."""

    scales: Tensor
    progress: Tensor
    history: Tensor
    newest: Tensor

    @staticmethod
    def initial(slots: int, length: int, device: torch.device | str = "cpu") -> "State":
        return State(
            torch.ones(2, slots, dtype=torch.float32, device=device),
            torch.zeros(2, dtype=torch.int64, device=device),
            torch.zeros(slots, length, dtype=torch.float32, device=device),
            torch.full((slots,), length - 1, dtype=torch.int32, device=device),
        )

    @property
    def length(self) -> int:
        return self.history.shape[1]

    def copied_to(self, device: torch.device | str) -> "State":
        return State(*(tensor.to(device, copy=True) for tensor in self))

    def newest_first(self) -> Tensor:
        ages = torch.arange(self.length, device=self.history.device)
        return self.history.gather(1, (self.newest[:, None] - ages) % self.length)

    def resized(self, length: int) -> "State":
        """With the newest amaxes, in their order from the first place on."""
        kept = min(length, self.length)
        history = self.history.new_zeros(len(self.history), length)
        history[:, :kept] = self.newest_first()[:, :kept].flip(1)
        return self._replace(history=history, newest=torch.full_like(self.newest, kept - 1))

    def field(self, name: str, slots: slice) -> Tensor:
        """A view, in the shape that `FP8TensorMeta` has."""
        if name == "amax_history":
            return self.history[slots].T
        return self.newest[slots][:1] if name == "amax_history_index" else self.scales[FIELDS.index(name), slots]

    def set_field(self, name: str, slots: slice, value: Tensor) -> None:
        (self.newest[slots] if name == "amax_history_index" else self.field(name, slots)).copy_(value.detach())


class Entry(FP8TensorMeta):
    """One of a module's `fp8_meta`. Its fields are views of the owner's `state`, and assigning to one copies."""

    def __init__(self, owner: Any, slots: slice) -> None:
        vars(self).update(_owner=owner, _slots=slots)

    def __getattr__(self, name: str) -> Any:
        if name not in FIELDS:
            raise AttributeError(f"FP8TensorMeta has no attribute {name!r}")
        return self._owner.state.field(name, self._slots)

    def __setattr__(self, name: str, value: Tensor) -> None:
        checks.is_tensor(name, value)
        checks.has_shape(name, value, getattr(self, name).shape)
        self._owner.state.set_field(name, self._slots, value)

    def __dir__(self) -> list[str]:
        return list(FIELDS)
