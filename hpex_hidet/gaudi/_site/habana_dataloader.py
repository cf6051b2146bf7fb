"""Gaudi's data loader, which decodes images on the card. Torch's takes the same arguments, and decodes on the host."""

from typing import Any

from torch.utils.data import DataLoader

__all__ = ["HabanaDataLoader"]


class HabanaDataLoader(DataLoader[Any]):
    pass
