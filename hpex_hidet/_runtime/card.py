"""The real device behind the name "hpu". As on a Gaudi, a process owns one card, and knows it as `hpu:0`."""

import functools
import os
from collections.abc import Callable

import torch

from hpex_hidet._runtime import settings, sides

poses_as_gaudi = False
"""Set by Gaudi mode."""

when_it_is_the_cpu: Callable[[], None] | None = None
"""Gaudi mode's, if it started with a GPU in sight that has since been hidden."""

is_open = False
"""Whether the process has taken its card, which is for good."""

# Gaudi scripts overwrite some of these, and so does Gaudi mode.
_cuda_is_available, _cuda_device_count = torch.cuda.is_available, torch.cuda.device_count
_cuda_current_device, _cuda_set_device = torch.cuda.current_device, torch.cuda.set_device


def is_gpu() -> bool:
    return not sides.are_apart and _cuda_is_available() and not settings.emulated_arch()


def _number(variable: str, text: str) -> int:
    if not text.strip().isdecimal():
        raise ValueError(f"{variable} must hold the number of a card, got {text!r}")
    return int(text)


def _launcher_number(*variables: str) -> int | None:
    """The first of the variables that is set. Launchers write -1 for "none"."""
    variable = next((name for name in variables if os.environ.get(name, "") not in ("", "-1")), None)
    return _number(variable, os.environ[variable]) if variable else None


def _local_rank() -> int | None:
    return _launcher_number("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")


def _listed_modules() -> list[int]:
    listed = os.environ.get("HABANA_VISIBLE_MODULES")
    return [_number("HABANA_VISIBLE_MODULES", entry) for entry in listed.split(",")] if listed else []


def modules() -> list[int]:
    """The numbers of the cards that this job may use. Without a GPU, the host is a card for each local rank."""
    if is_gpu():
        return _listed_modules() or list(range(_cuda_device_count()))
    ranks = _launcher_number("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    return list(range(max(ranks, (_local_rank() or 0) + 1)))


def _assigned_index() -> int | None:
    """The GPU that a launcher's variables give to this process, if they give one."""
    if (module := _launcher_number("HLS_MODULE_ID")) is not None:
        return module
    rank = _local_rank()
    if listed := _listed_modules():
        if (rank or 0) >= len(listed):
            raise ValueError(f"HABANA_VISIBLE_MODULES must have an entry for local rank {rank}, got {listed}")
        return listed[rank or 0]
    return rank


def _take_gpu() -> torch.device:
    if (index := _assigned_index()) is not None:
        if index >= (count := _cuda_device_count()):
            raise RuntimeError(f"the launcher's variables give this process card {index}, but there are {count} GPUs")
        _cuda_set_device(index)
    return torch.device("cuda", _cuda_current_device())


@functools.cache
def device() -> torch.device:
    """The card: a GPU, which the first call makes current, or else the host."""
    global is_open
    card = _take_gpu() if is_gpu() else sides.CARD
    is_open = True
    if card is sides.CARD and when_it_is_the_cpu:
        when_it_is_the_cpu()
    return card


def make_current() -> None:
    """For this thread: each new one starts on the first GPU."""
    if (card := device()).type == "cuda":
        _cuda_set_device(card.index)
