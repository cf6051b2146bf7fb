"""Tells the user's program from the libraries that it runs on."""

import functools
import sysconfig
from pathlib import Path

LIBRARIES = ("torch", "hpex_hidet", "habana_frameworks", "transformers", "accelerate")
"""These are no part of the program even when they run from a checkout."""


@functools.lru_cache(maxsize=4096)
def is_library(module: str, file: str) -> bool:
    """Whether code is Python's own or an installed package's."""
    path = Path(file)
    return (
        module.partition(".")[0] in LIBRARIES
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or file.startswith("<frozen")
        or path.is_relative_to(sysconfig.get_path("stdlib"))
    )
