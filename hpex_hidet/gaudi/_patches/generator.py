"""`torch.Generator("hpu")`."""

from typing import Any

import torch

from hpex_hidet._runtime import sides
from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import Function, check, replace_constructor, wrap_getter

_TorchGenerator = torch.Generator


class _CardGenerator(_TorchGenerator):
    """Where the card is the CPU, only its class tells it from the host's."""

    def __reduce__(self) -> Any:
        return _CardGenerator, *super().__reduce__()[1:]


def _new(cls: type, device: Any = "cpu") -> Any:
    device = real(device)
    return _TorchGenerator.__new__(_CardGenerator if device is CARD and cls is _TorchGenerator else cls, device)  # type: ignore[call-arg]


def _device(original: Function) -> Function:
    def getter(self: Any) -> torch.device:
        if not sides.are_apart or original(self) != HOST:
            return original(self)
        return CARD if type(self) is _CardGenerator or self is sides.generator else HOST

    return getter


def install() -> None:
    wrap_getter(_TorchGenerator, "device", _device)
    replace_constructor(torch, "Generator", _new)
    check(isinstance(torch.default_generator, torch.Generator), "torch's generators stay instances of the class")
