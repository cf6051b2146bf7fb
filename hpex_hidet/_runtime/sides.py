"""Host and card where both are the CPU. Gaudi mode keeps them apart, and elsewhere they are one.

Torch must see one device, so each side is an ordinary `cpu` device that is known by identity. One that is neither, such
as a fake tensor's, names no side.
"""

import threading

import torch

HOST, CARD = torch.device("cpu"), torch.device("cpu")

CARD_NAME = "".join("cpu")
"""What libraries get as the card's name and type. It too is known by identity, so it leads back to the card."""

are_apart = False

generator = torch.default_generator
"""The card's."""


class _Autocast(threading.local):
    dtypes: tuple[torch.dtype | None, torch.dtype | None] | None = None
    """The host's and the card's, with None for off. Unless this is set, both follow torch's autocast for the CPU."""


autocast = _Autocast()
_is_autocast_enabled, _get_autocast_dtype = torch.is_autocast_enabled, torch.get_autocast_dtype  # before any patch


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of the autocast region that covers one side, if one is open."""
    if not _is_autocast_enabled("cpu"):
        return None
    is_a_side = device is HOST or device is CARD
    return autocast.dtypes[device is CARD] if autocast.dtypes and is_a_side else _get_autocast_dtype("cpu")


def is_same(a: torch.device, b: torch.device) -> bool:
    """For deciding whether to move a tensor. To our code `==` finds the sides equal, so that ops take both."""
    return a is b or (a == b and not (are_apart and (a is CARD or b is CARD)))


def keep_apart() -> None:
    global are_apart, generator
    are_apart, generator = True, torch.Generator().manual_seed(torch.initial_seed())
