"""The real device behind the name "hpu". As on a Gaudi, a process owns one card, and knows it as `hpu:0`."""

import functools
import os

import torch

from hpex_hidet._runtime import settings

poses_as_gaudi = False
"""Set by Gaudi mode."""

# Gaudi scripts overwrite some of these, and so does Gaudi mode.
_cuda_is_available, _cuda_device_count = torch.cuda.is_available, torch.cuda.device_count
_cuda_current_device, _cuda_set_device = torch.cuda.current_device, torch.cuda.set_device


def is_gpu() -> bool:
    return _cuda_is_available() and not settings.emulated_arch()


def _number(variable: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{variable} must hold the number of a card, got {text!r}")
    return int(text)


def _assigned_index() -> int | None:
    """The GPU that a launcher's variables give to this process, if they give one."""
    if module := os.environ.get("HLS_MODULE_ID"):
        return _number("HLS_MODULE_ID", module)
    variable = next((name for name in ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK") if os.environ.get(name)), None)
    rank = _number(variable, os.environ[variable]) if variable and os.environ[variable] != "-1" else None
    if visible := os.environ.get("HABANA_VISIBLE_MODULES"):
        modules = visible.split(",")
        if (rank or 0) >= len(modules):
            raise ValueError(f"HABANA_VISIBLE_MODULES must have an entry for local rank {rank}, got {visible!r}")
        return _number("HABANA_VISIBLE_MODULES", modules[rank or 0])
    return rank


@functools.cache
def device() -> torch.device:
    """The card: a GPU, which the first call makes current, or else the host."""
    if not is_gpu():
        return torch.device("cpu")
    if (index := _assigned_index()) is not None:
        if index >= (count := _cuda_device_count()):
            raise RuntimeError(f"the launcher's variables give this process card {index}, but there are {count} GPUs")
        _cuda_set_device(index)
    return torch.device("cuda", _cuda_current_device())
