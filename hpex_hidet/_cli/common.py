"""What the subcommands share."""

from collections.abc import Collection, Iterable, Sequence
from typing import TypeVar

import torch
from tqdm import tqdm

from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime import plans, settings

Item = TypeVar("Item")


def device_at_hand() -> torch.device:
    """The current GPU if there is one. The emulator, when it is asked for, takes CPU tensors."""
    if torch.cuda.is_available() and not settings.emulated_arch():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def device_with_kernels() -> torch.device:
    device = device_at_hand()
    if isinstance(reason := plans.device_for(device), str):
        raise UsageError(f"no kernel can run here: {reason}")
    return device


def known_ops(names: Sequence[str], known: Collection[str]) -> list[str]:
    for name in names:
        if name not in known:
            raise UsageError(f"there is no op {name!r}; choose from {', '.join(known)}")
    return list(dict.fromkeys(names))


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterable[Item]:
    return tqdm(items, description, total, leave=False, unit="case")
