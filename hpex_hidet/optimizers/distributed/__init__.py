"""Gaudi's `hpex.optimizers.distributed`."""

from hpex_hidet.optimizers.distributed.FusedAdamW import FusedAdamW

__all__ = ["FusedAdamW"]
