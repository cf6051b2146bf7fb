"""Pinned memory for "hpu"."""

from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from hpex_hidet.gaudi._alias import is_the_card
from hpex_hidet.gaudi._patches.replacing import translate


def _unless_the_card(device: Any) -> Any:
    """Torch pins for its accelerator by itself, and warns if it is told which."""
    return None if is_the_card(device) else device


def install() -> None:
    translate(Tensor, "pin_memory", "device", _unless_the_card, position=1)
    translate(Tensor, "is_pinned", "device", _unless_the_card, position=1)
    translate(DataLoader, "__init__", "pin_memory_device", lambda device: _unless_the_card(device) or "")
