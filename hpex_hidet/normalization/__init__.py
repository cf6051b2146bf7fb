"""Gaudi's `hpex.normalization`."""

from hpex_hidet.normalization.FusedRMSNorm import FusedRMSNorm, RmsNormBwdMode

__all__ = ["FusedRMSNorm", "RmsNormBwdMode"]
