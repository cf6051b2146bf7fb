"""Gaudi's two modes. Ops run at once in both, but programs choose their own path by the answer."""

import os

__all__ = ["is_lazy"]

_is_lazy: bool | None = None


def is_lazy() -> bool:
    """True unless `PT_HPU_LAZY_MODE` is 0. The first call's answer stands."""
    global _is_lazy
    if _is_lazy is None:
        _is_lazy = os.environ.get("PT_HPU_LAZY_MODE", "1").strip() != "0"
    return _is_lazy
