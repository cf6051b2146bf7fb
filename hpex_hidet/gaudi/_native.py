"""The parts of Gaudi mode that are written in C++. They are built at first use, and cached beside the kernels."""

import ctypes
import hashlib
import platform
from collections.abc import Sequence

from hpex_hidet._runtime import cache, cxx
from hpex_hidet._runtime.program import Program


def library(
    name: str, source: str, flags: Sequence[str], built_for: str = "", paths: Sequence[str] = ()
) -> ctypes.PyDLL:
    """Its functions keep Python's lock. `paths` are options that differ between machines, and `built_for` stands for
    them in the cache's key."""
    ingredients = repr((source, flags, built_for, cxx.command(), platform.machine(), platform.libc_ver()))
    key = f"{name}-cpu-gaudi-{hashlib.sha256(ingredients.encode()).hexdigest()[:24]}"
    if not (program := cache.read(key)):
        program = Program(source, [], [], *cxx.compile_library(source, flags, paths))
        cache.write(key, program, "a part of Gaudi mode")
    return ctypes.PyDLL(None, handle=cxx.load_library(program.binary)._handle)
