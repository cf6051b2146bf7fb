"""Our own libraries in C++. They are built at first use, and cached beside the kernels."""

import ctypes
import hashlib
import platform
from collections.abc import Sequence
from pathlib import Path

import torch

from hpex_hidet._runtime import cache, cxx
from hpex_hidet._runtime.program import Program


def library(
    name: str, source: str, flags: Sequence[str], built_for: str = "", paths: Sequence[str] = ()
) -> ctypes.PyDLL:
    """Its functions keep Python's lock. `paths` are options that differ between machines, and `built_for` stands for
    them in the cache's key."""
    ingredients = repr((source, flags, built_for, cxx.command(), platform.machine(), platform.libc_ver()))
    key = f"{name}-cpu-native-{hashlib.sha256(ingredients.encode()).hexdigest()[:24]}"
    if not (program := cache.read(key)):
        program = Program(source, [], [], *cxx.compile_library(source, flags, paths))
        cache.write(key, program, "a part of hpex_hidet itself")
    return ctypes.PyDLL(None, handle=cxx.load_library(program.binary)._handle)


def source_of(path: Path) -> str:
    """With the headers beside it written in, as the compiler reads no file of ours and the key must cover them."""
    source = path.read_text()
    for header in path.parent.glob("*.h"):
        source = source.replace(f'#include "{header.name}"', header.read_text())
    return source


def torch_library(name: str, path: Path, flags: Sequence[str], needs: Sequence[str] = ()) -> ctypes.PyDLL:
    """One that is built against torch's headers. `needs` names more of torch's libraries."""
    root, version = Path(torch.__file__).parent, f"{torch.__version__} {torch.version.git_version}"
    paths = f"-I{root / 'include'}", f"-L{root / 'lib'}", *(f"-l{each}" for each in ("c10", "torch_cpu", *needs))
    return library(name, source_of(path), ("-std=gnu++20", *flags), version, paths)
