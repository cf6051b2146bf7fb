"""Importing this lets a program that was written for CUDA run on the card."""

from hpex_hidet.gaudi import _patches
from hpex_hidet.gaudi._patches import migration

_patches.apply(migration)
