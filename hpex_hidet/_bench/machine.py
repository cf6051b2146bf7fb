"""The hardware and the versions behind a set of figures."""

import ctypes
import platform
from typing import TypedDict

import torch

import hpex_hidet
from hpex_hidet._runtime import cpu, cxx, nvrtc, plans

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
_METHOD = {
    "cpu": "For every contender, malloc keeps freed memory, so that page faults stay out of the times.",
    "cuda": "Kernels are timed with events, without the host's launch time, on inputs rotated past L2.",
}


class About(TypedDict):
    hardware: dict[str, str]
    versions: dict[str, str]
    method: str


def describe(device: torch.device) -> About:
    hardware = {"cpu": f"{cpu.model_name()} ({cpu.host_arch()}, {torch.get_num_threads()} threads)"}
    if device.type == "cuda":
        served = plans.device_for(device)
        arch = served if isinstance(served, str) else served.target.arch
        hardware = {"gpu": f"{torch.cuda.get_device_name(device)} ({arch})", **hardware}
    versions = {
        "hpex-hidet": hpex_hidet.__version__,
        "torch": str(torch.__version__),
        "Python": platform.python_version(),
        "compiler": nvrtc.version() if device.type == "cuda" else cxx.version(),
    }
    return About(hardware=hardware, versions=versions, method=_METHOD[device.type])


def prepare(device: torch.device) -> About:
    """Readies this process for timing, for good, and describes it."""
    if device.type == "cpu":
        # By default each large tensor gets fresh pages, and faulting them in takes longer than most kernels.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)
    return describe(device)
