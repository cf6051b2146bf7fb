"""Translates "hpu" into the real device."""

import os
from typing import Any

import torch

from hpex_hidet._runtime import card

names = {"hpu"}
"""The device types that mean the card. `gpu_migration` adds "cuda" where there is no GPU."""


def _is_own_index(index: int | None) -> bool:
    """Gaudi numbers each process's card 0, but scripts give their local rank too, or `x.device.index`."""
    return not index or str(index) == os.environ.get("LOCAL_RANK") or (card.is_open and index == card.device().index)


def real(device: Any) -> Any:
    """The card if `device` is one of its names. Anything else comes back as it is, for torch to judge."""
    kind = type(device)
    if kind is int:
        return card.device() if _is_own_index(device) else device
    if kind is not torch.device and not issubclass(kind, str):
        return device
    if (name := str(device) if kind is torch.device else device) in names:
        return card.device()
    if name.partition(":")[0] not in names:
        return device
    if not _is_own_index(torch.device(name).index):
        raise RuntimeError(f"the device must be 'hpu' or 'hpu:0', as each process has one card, got '{device}'")
    return card.device()


def real_type(device_type: Any) -> Any:
    """Like `real`, for arguments that take a device's type alone."""
    if isinstance(device_type, str) and device_type.partition(":")[0] in names:
        return "cuda" if card.is_gpu() else "cpu"
    return device_type
