"""The states of the random generators. A replay draws afresh from torch's, and cannot draw from any other."""

import pickle
import random

import torch
from torch import Tensor

from hpex_hidet._runtime import card, sides


class TorchState:
    def __init__(self) -> None:
        self._generators = [torch.default_generator, sides.generator] if sides.are_apart else [torch.default_generator]
        if (device := card.device()).type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])
        self._states: list[Tensor] = [generator.get_state() for generator in self._generators]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TorchState) and all(map(torch.equal, self._states, other._states))

    __hash__ = None  # type: ignore[assignment]

    def restore(self) -> None:
        for generator, state in zip(self._generators, self._states, strict=True):
            generator.set_state(state)


def python_state() -> object:
    import numpy.random  # which NumPy loads only on demand

    return random.getstate(), pickle.dumps(numpy.random.get_state())
