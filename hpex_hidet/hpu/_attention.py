"""Gaudi's choice between storing attention's weights for backward and computing them again.

The flag is kept, for the whole process, for programs that set and read it. It changes nothing here: backward always
recomputes, which gives the same gradients in less memory.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_recompute = True


def enable_recompute_sdp(enabled: bool) -> None:
    global _recompute
    _recompute = bool(enabled)


def recompute_sdp_enabled() -> bool:
    return _recompute


@contextmanager
def sdp_kernel(enable_recompute: bool = True) -> Iterator[dict[str, Any]]:
    """Sets the flag for the length of a `with` block."""
    previous = recompute_sdp_enabled()
    enable_recompute_sdp(enable_recompute)
    try:
        yield {}
    finally:
        enable_recompute_sdp(previous)
