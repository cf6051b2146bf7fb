"""Pinned memory for "hpu". Where the card is the host there is no copy to speed up, so nothing is pinned."""

from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from hpex_hidet._runtime import card
from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import Function, translate, wrap


def _unless_the_card(device: Any) -> Any:
    """Torch pins for its accelerator by itself, and warns if it is told which."""
    return None if real(device) is not device else device


def _pin_memory(original: Function) -> Function:
    def wrapper(self: Tensor, device: Any = None) -> Tensor:
        device = _unless_the_card(device)
        return self if device is None and not card.is_gpu() else original(self, device)

    return wrapper


def install() -> None:
    wrap(Tensor, "pin_memory", _pin_memory)
    translate(Tensor, "is_pinned", "device", _unless_the_card, position=1)
    translate(DataLoader, "__init__", "pin_memory", lambda pin: pin and card.is_gpu())
    translate(DataLoader, "__init__", "pin_memory_device", lambda device: _unless_the_card(device) or "")
