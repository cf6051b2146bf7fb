"""`torch.Generator("hpu")`."""

from typing import Any

import torch

from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import assign, check
from hpex_hidet.hpu._untraced import never_compiled

_TorchGenerator = torch.Generator


class _SameInstances(type(_TorchGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return type.__instancecheck__(_TorchGenerator if cls is Generator else cls, instance)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_TorchGenerator if cls is Generator else cls, subclass)


class Generator(_TorchGenerator, metaclass=_SameInstances):
    """Makes torch's own generators, whose constructor is in C and cannot be wrapped."""

    __module__ = "torch"

    @never_compiled
    def __new__(cls, device: Any = "cpu") -> Any:
        return _TorchGenerator.__new__(_TorchGenerator if cls is Generator else cls, real(device))  # type: ignore[call-arg]


def install() -> None:
    assign(torch, "Generator", Generator)
    check(isinstance(torch.default_generator, torch.Generator), "torch's generators stay instances of the class")
