"""Gaudi's `hpex.normalization`."""

from hpex_hidet.normalization.FusedClipNorm import FusedClipNorm
from hpex_hidet.normalization.FusedRMSNorm import FusedRMSNorm, RmsNormBwdMode

__all__ = ["FusedClipNorm", "FusedRMSNorm", "RmsNormBwdMode"]
