"""Translates "hpu" into the real device."""

import os
from typing import Any

import torch

from hpex_hidet._runtime import card
from hpex_hidet._runtime.sides import CARD, CARD_NAME, HOST
from hpex_hidet.gaudi import _cpython

names = {"hpu"}
"""The device types that mean the card. `gpu_migration` adds "cuda" where there is no GPU."""

# Gaudi mode replaces these.
true_type, true_index = _cpython.getter_of(torch.device.type), _cpython.getter_of(torch.device.index)


def is_own_index(index: int | None) -> bool:
    """Gaudi numbers each process's card 0, but scripts give their local rank too, or `x.device.index`."""
    return not index or str(index) == os.environ.get("LOCAL_RANK") or (card.is_open and index == card.device().index)


def real(device: Any) -> Any:
    """The card if `device` is one of its names. Anything else comes back as it is, for torch to judge."""
    kind = type(device)
    if kind is str and device in names:
        return card.device()
    if kind is int:
        return card.device() if is_own_index(device) else device
    if kind is torch.device:
        if device is CARD or true_type(device) not in names:
            return device
        index = true_index(device)
    elif not issubclass(kind, str) or not (device is CARD_NAME or device.partition(":")[0] in names):
        return device
    else:
        index = true_index(torch.device(device)) if ":" in device else None
    if not is_own_index(index):
        raise RuntimeError(f"the device must be 'hpu' or 'hpu:0', as each process has one card, got '{device}'")
    return card.device()


def is_the_card(device: Any) -> bool:
    """Whether `device` is one of its names, which torch would not take for it."""
    return device is CARD or real(device) is not device


def side_named(device: Any) -> torch.device | None:
    """Where the card is the CPU, the side that a real device or its name stands for."""
    if device is CARD or device is HOST:
        return device
    if type(device) is torch.device:
        return HOST if true_index(device) == 0 and true_type(device) == "cpu" else None
    return HOST if isinstance(device, str) and device.partition(":")[0] == "cpu" else None


def is_plain_cpu(device: Any) -> bool:
    """Also of one that names no side. A tracer's may be either, and in eager code it was made before Gaudi mode."""
    return type(device) is torch.device and true_index(device) is None and true_type(device) == "cpu"


def real_type(device_type: Any) -> Any:
    """Like `real`, for arguments that take a device's type alone."""
    if isinstance(device_type, str) and device_type.partition(":")[0] in names:
        return "cuda" if card.is_gpu() else CARD_NAME
    return device_type
