"""Two devices for the tests of placement. Without a GPU, "hpu" is made to mean torch's lazy device, which computes real
values and refuses to mix its tensors with the host's."""

import functools

import pytest
import torch

from hpex_hidet._runtime import card

CPU = torch.device("cpu")
HAS_GPU = torch.cuda.is_available()


@functools.cache
def lazy_device():
    from torch._lazy import ts_backend

    ts_backend.init()
    return torch.device("lazy", 0)


@pytest.fixture(name="other")
def other_device(monkeypatch):
    """The device behind "hpu", which is never the host."""
    if not HAS_GPU:
        monkeypatch.setattr(card, "device", lazy_device)
    torch.manual_seed(0)
    return card.device()
