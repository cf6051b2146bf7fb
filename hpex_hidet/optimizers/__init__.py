"""Gaudi's `hpex.optimizers`."""

from hpex_hidet.optimizers import distributed
from hpex_hidet.optimizers.FusedAdagrad import FusedAdagrad
from hpex_hidet.optimizers.FusedAdamW import FusedAdamW
from hpex_hidet.optimizers.FusedLamb import FusedLamb
from hpex_hidet.optimizers.FusedLars import FusedLars
from hpex_hidet.optimizers.FusedResourceApplyMomentum import FusedResourceApplyMomentum
from hpex_hidet.optimizers.FusedSGD import FusedSGD
from hpex_hidet.optimizers.MarkstepAdam import Adam
from hpex_hidet.optimizers.MarkstepAdamW import AdamW

__all__ = [
    "Adam",
    "AdamW",
    "FusedAdagrad",
    "FusedAdamW",
    "FusedLamb",
    "FusedLars",
    "FusedResourceApplyMomentum",
    "FusedSGD",
    "distributed",
]
