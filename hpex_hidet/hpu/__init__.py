"""Gaudi's `habana_frameworks.torch.hpu`."""

from hpex_hidet.hpu._attention import enable_recompute_sdp, recompute_sdp_enabled, sdp_kernel

__all__ = ["enable_recompute_sdp", "recompute_sdp_enabled", "sdp_kernel"]
