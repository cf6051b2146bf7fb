"""What differs between a GPU and the host. The rest of `hpu` is written once, over `current()`."""

import functools

import torch

from hpex_hidet._runtime import card
from hpex_hidet.hpu._backends.cuda import Cuda
from hpex_hidet.hpu._backends.host import Host
from hpex_hidet.hpu._untraced import untraced

Backend = Cuda | Host


@functools.cache
def _backend(device: torch.device) -> Backend:
    return Cuda(device) if device.type == "cuda" else Host()


@untraced
def current() -> Backend:
    """The card's backend. The first call takes the card, and so initialises CUDA."""
    return _backend(card.device())
