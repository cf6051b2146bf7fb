"""Show the device, compilers and cache in use, and how to get what is missing."""

import argparse
import os
import platform
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from pathlib import Path
from typing import cast

import torch
from tabulate import tabulate

import hpex_hidet
from hpex_hidet._cli import cache
from hpex_hidet._cli.common import device_at_hand
from hpex_hidet._runtime import cpu, cxx, nvrtc, plans, settings, verdicts
from hpex_hidet._runtime.device import CudaDevice
from hpex_hidet._runtime.events import is_hoppers
from hpex_hidet._runtime.verdicts import Verdict

_VARIABLES = (
    "HPEX_HIDET_BACKEND",
    "HPEX_HIDET_ARCH",
    "HPEX_HIDET_STRICT",
    "HPEX_HIDET_TORCH_OPS",
    "HPEX_HIDET_CACHE",
    "CXX",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _package(name: str, requirement: str) -> str:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return f"not installed; run `pip install {requirement}`"


def _target() -> str:
    device = plans.device_for(device_at_hand())
    return f"nothing, so ops fall back to plain PyTorch: {device}" if isinstance(device, str) else str(device.target)


def _one_gpu(index: int) -> str:
    name, device = torch.cuda.get_device_name(index), plans.device_for(torch.device("cuda", index))
    if isinstance(device, str):
        return f"{name}, not used: {device}"
    shared = f"{device.target.shared_bytes >> 10} KiB of shared memory a block"
    return f"{name}, {device.target.arch}, {device.processors()} multiprocessors, {shared}"


def _gpus() -> str:
    if not torch.version.cuda:
        return "none: this build of torch has no CUDA. For an NVIDIA GPU, install a CUDA build from pytorch.org"
    if not torch.cuda.is_available():
        return f"none: torch sees no GPU. Check `nvidia-smi`, and that the driver supports CUDA {torch.version.cuda}"
    from hpex_hidet._runtime.cuda import driver_version

    return "\n".join([*map(_one_gpu, range(torch.cuda.device_count())), f"driver for CUDA {driver_version()}"])


def _cpu() -> str:
    return f"{cpu.model_name()}, {cpu.host_arch() or 'no AVX2'}, {torch.get_num_threads()} threads"


def _nvrtc() -> str:
    version = nvrtc.version()
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    return ", ".join([version, *{file for file in mapped if "/libnvrtc.so" in file}])


def _cache() -> str:
    folder = settings.cache_folder().absolute() / "kernels"
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        return cache.summary()
    return f"{cache.summary()}\nnot writable, so each process compiles anew; set HPEX_HIDET_CACHE to another folder"


def _verdicts(test: str) -> list[Verdict]:
    device = plans.device_for(device_at_hand())
    if isinstance(device, str) or device.target.is_cpu:
        return []
    return sorted(verdict for verdict in verdicts.stored(cast(CudaDevice, device)) if verdict.test == test)


def _checks() -> str:
    if not (found := _verdicts("check")):
        return "none: a CUDA program is checked when it is first needed"
    passed = Counter(f"{one.name}{' for sm_90a' * is_hoppers(one.subject)}" for one in found if one.passed)
    lines = [f"passed: {', '.join(f'{name} ({count})' for name, count in passed.items()) or 'none'}"]
    return "\n".join(
        [*lines, *(f"not used: {one.name} {one.finding}: {one.subject}" for one in found if not one.passed)]
    )


def _races() -> str:
    lines = [
        f"{'ours' if one.passed else 'stock'}: {one.name}, {one.subject} ({one.finding})" for one in _verdicts("race")
    ]
    return "\n".join(lines) or "none: on a GPU, `patch` times each kind of call against the model's own"


def _variables() -> str:
    return "\n".join(f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ) or "none set"


_FACTS: dict[str, Callable[[], str]] = {
    "hpex-hidet": lambda: hpex_hidet.__version__,
    "Kernels run on": _target,
    "GPU": _gpus,
    "CPU": _cpu,
    "CUDA compiler": _nvrtc,
    "C++ compiler": cxx.version,
    "Cache": _cache,
    "Checks": _checks,
    "Races": _races,
    "Variables": _variables,
    "Python": platform.python_version,
    "torch": lambda: str(torch.__version__),
    "Hidet": lambda: _package("hidet", "hidet==0.6.1"),
    "cuda-bindings": lambda: _package("cuda-bindings", "cuda-bindings"),
    "transformers": lambda: _package("transformers", "transformers"),
}


def _answer(fact: Callable[[], str]) -> str:
    try:
        return fact()
    except Exception as error:  # this command is for machines on which something is broken
        return str(error).strip().partition("\n")[0] or type(error).__name__


def text() -> str:
    return tabulate([(name, _answer(fact)) for name, fact in _FACTS.items()], tablefmt="plain", disable_numparse=True)


def run(arguments: argparse.Namespace) -> int:
    print(text())
    return 0
