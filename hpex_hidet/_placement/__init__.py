"""Choosing devices, and putting models, optimizers and batches on them."""

from hpex_hidet._placement.accelerator import Accelerator
from hpex_hidet._placement.placing import place

__all__ = ["Accelerator", "place"]
