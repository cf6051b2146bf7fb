"""Gaudi's `hpex.movingavrg`."""

from hpex_hidet.movingavrg.FusedEMA import FusedEMA

__all__ = ["FusedEMA"]
