"""The system's C++ compiler, which builds the CPU kernels and everything that the emulator runs."""

import ctypes
import functools
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from hpex_hidet._runtime.program import CompileError

HOW_TO_INSTALL = (
    "Install g++ (`apt install g++`, `dnf install gcc-c++` or `conda install -c conda-forge gxx`), "
    "or set CXX to its path."
)
# No -ffast-math: it removes NaN and infinity, and loading such a library flushes the caller's subnormals to zero.
_FLAGS = ("-std=gnu++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-fno-math-errno", "-w")
KERNEL_LIBRARIES = ("-fno-exceptions", "-nodefaultlibs", "-lgomp", "-lm", "-lc", "-lgcc")
"""Kernels need no C++ library, and linking to one takes as long as compiling a small kernel."""


def command() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX", ""))) or ("g++",)


def _run(compiler: Sequence[str], arguments: Sequence[str], source: str = "") -> str:
    name = shlex.join(compiler)
    try:
        result = subprocess.run([*compiler, *arguments], input=source, capture_output=True, text=True, errors="replace")
    except OSError as error:
        raise CompileError(f"Cannot run the C++ compiler `{name}`: {error.strerror}. {HOW_TO_INSTALL}") from None
    if result.returncode:
        raise CompileError(f"`{name}` failed. It must be g++ 11 or later. {HOW_TO_INSTALL}\n{result.stderr[:4000]}")
    return result.stdout + result.stderr


@functools.cache
def _version(compiler: tuple[str, ...]) -> str:
    return _run(compiler, ["--version"]).partition("\n")[0]


def version() -> str:
    return _version(command())


def compile_library(source: str, flags: Sequence[str], libraries: Sequence[str] = ()) -> tuple[bytes, str]:
    """The shared library, and what the compiler printed."""
    with tempfile.TemporaryDirectory(prefix="hpex_hidet-") as folder:
        library = Path(folder, "library.so")
        log = _run(command(), [*_FLAGS, *flags, "-xc++", "-", "-o", str(library), *libraries], source)
        return library.read_bytes(), log


def _file_in_memory() -> int:
    """Pythons that were built for old systems, as conda's and uv's are, lack `os.memfd_create`."""
    close_on_exec = 1
    if (descriptor := ctypes.CDLL(None, use_errno=True).memfd_create(b"hpex_hidet", close_on_exec)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def load_library(binary: bytes, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL:
    """Loads from memory, so that neither a change to the cache nor a `noexec` mount can reach the code."""
    with os.fdopen(_file_in_memory(), "wb") as memory, tempfile.TemporaryDirectory() as folder:
        memory.write(binary)
        memory.flush()
        # The loader knows libraries by path, and the descriptor's own path will be used again.
        path = Path(folder, "library.so")
        path.symlink_to(f"/proc/self/fd/{memory.fileno()}")
        return ctypes.CDLL(str(path), mode)
