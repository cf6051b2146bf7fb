"""How a `Linear` fills its weight, kept for `reset_parameters`."""

import pickle
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from torch import Tensor

from hpex_hidet.hpu.graphs._state import Unwatched

_DEVIATION = 0.023


def _lost_method(weight: Tensor) -> None:
    raise RuntimeError("reset_parameters() needs init_method and get_rng_state_tracker, which could not be pickled")


class Initializer(Unwatched):
    def __init__(
        self, method: Callable[[Tensor], object] | None = None, get_tracker: Callable[[], Any] | None = None
    ) -> None:
        self._method, self._get_tracker = method, get_tracker

    def fill(self, weight: Tensor) -> None:
        with self._get_tracker().fork() if self._get_tracker else nullcontext():
            self._method(weight) if self._method else weight.normal_(std=_DEVIATION)

    def __deepcopy__(self, memo: object) -> "Initializer":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """The functions are often closures, which must not keep a layer from being pickled."""
        try:
            pickle.dumps(functions := (self._method, self._get_tracker))
        except (pickle.PicklingError, AttributeError, TypeError):
            return Initializer, (_lost_method,)
        return Initializer, functions
