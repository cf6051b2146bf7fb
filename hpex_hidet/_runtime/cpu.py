"""Launches CPU kernels, on torch's own OpenMP threads."""

import ctypes
import functools
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import cxx
from hpex_hidet._runtime.device import Memory, Runner, argument_packer
from hpex_hidet._runtime.program import Program


def host_arch() -> str | None:
    """Follows torch, and so obeys `ATEN_CPU_CAPABILITY`. None below AVX2."""
    capability = torch.backends.cpu.get_cpu_capability()
    if capability == "AVX512":
        return "avx512_bf16" if torch.cpu._is_avx512_bf16_supported() else "avx512"
    return "avx2" if capability == "AVX2" else None


@functools.cache
def model_name() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return model[1].strip() if model else platform.machine()


class Entry:
    """A loaded program's `launch(threads, packed)`."""

    def __init__(self, program: Program) -> None:
        self._function, self.pack = cxx.load_library(program.binary).launch, argument_packer(program)
        self._function.restype = None  # ctypes passes an int and bytes rightly, and sooner than with `argtypes`
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value or 0

    def launch(self, tensors: Sequence[Memory], scalars: Sequence[float]) -> None:
        packed = self.pack(*[0 if t is None else t.data_ptr() for t in tensors], *scalars)
        self._function(torch.get_num_threads(), packed)


class Cpu:
    def __init__(self, arch: str) -> None:
        self.target = Target("cpu", arch)

    @property
    def name(self) -> str:
        return f"{model_name()} ({self.target.arch})"

    def processors(self) -> int:
        return torch.get_num_threads()

    def load(self, program: Program) -> Runner:
        return Entry(program).launch
