"""Reading a `device` argument, and checking others."""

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


def _get_device_index(device: DeviceLike, optional: bool = False) -> int:
    """The number in a device or its name, even beyond the count of cards. With `optional`, None means the card."""
    if device is None and not optional:
        raise ValueError("device must be an hpu device or an index unless optional is set, got None")
    return _unchecked_index(device)


def check_int(name: str, value: object, least: int, most: int | None = None) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if int(value) < least or (most is not None and int(value) > most):
        expected = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {expected}, got {value}")


def check_module(name: str, value: object, *, optional: bool = False) -> None:
    if not (isinstance(value, torch.nn.Module) or (optional and value is None)):
        raise TypeError(f"{name} must be a torch.nn.Module{' or None' if optional else ''}, got {type(value).__name__}")
