"""`torch.Generator("hpu")`."""

from typing import Any

import torch

from hpex_hidet._runtime import sides
from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import Function, check, replace_constructor, wrap_getter

_TorchGenerator = torch.Generator

_cards: set[int] = set()
"""The addresses of those made for the card, where it is the CPU. A subclass would be refused by dynamo."""


def _new(cls: type, device: Any = "cpu") -> Any:
    generator: Any = _TorchGenerator.__new__(cls, device := real(device))  # type: ignore[call-arg]
    (_cards.add if device is CARD else _cards.discard)(generator._cdata)
    return generator


def _device(original: Function) -> Function:
    def getter(self: Any) -> torch.device:
        if not sides.are_apart or original(self) != HOST:
            return original(self)
        return CARD if self._cdata in _cards or self is sides.generator else HOST

    return getter


def install() -> None:
    wrap_getter(_TorchGenerator, "device", _device)
    replace_constructor(torch, "Generator", _new)
    check(isinstance(torch.default_generator, torch.Generator), "torch's generators stay instances of the class")
