"""Reading a `device` argument."""

import numbers

import torch

from hpex_hidet._runtime import card
from hpex_hidet.hpu._untraced import untraced

DeviceLike = torch.device | str | int | None


def _parse(text: str) -> torch.device:
    try:
        return torch.device(text)
    except RuntimeError:
        raise ValueError(f"device must be 'hpu' or 'hpu:<index>', got {text!r}") from None


@untraced
def _is_the_card(device: torch.device) -> bool:
    """A tensor on "hpu" reports the real device, and programs hand that back."""
    real = card.device()
    return device.type == real.type and (real.index is None or device.index in (None, real.index))


def _unchecked_index(device: DeviceLike) -> int:
    if device is None:
        return 0
    if isinstance(device, numbers.Integral) and not isinstance(device, bool):
        return int(device)
    if isinstance(device, str):
        device = _parse(device)
    if not isinstance(device, torch.device):
        raise TypeError(f"device must be None, an int, a str or a torch.device, got {type(device).__name__}")
    if device.type == "hpu":
        return device.index or 0
    if not _is_the_card(device):
        raise ValueError(f"device must be an hpu device or {card.device()}, which stands for it, got {device}")
    return 0


def device_index(device: DeviceLike, error: type[Exception] = AssertionError) -> int:
    """The index that `device` names. Whichever it is, a process goes on to use its own card, as on a Gaudi."""
    index = _unchecked_index(device)
    if index != 0 and not 0 < index < (count := len(card.modules())):
        raise error(f"device must have an index from 0 to {count - 1}, got {index}")
    return index
