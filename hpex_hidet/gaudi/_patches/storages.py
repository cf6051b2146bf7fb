"""Storages can be made on "hpu", and moved there and back. They go as tensors of bytes, which know the way."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hpex_hidet._runtime import card
from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import Function, assign, wrap
from hpex_hidet.hpu._untraced import never_compiled


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


@never_compiled
def _new(cls: type, *arguments: Any, **keywords: Any) -> UntypedStorage:
    device = real(keywords.get("device"))
    if device is None or not card.is_open or device is not card.device():
        return torch._C.StorageBase.__new__(cls, *arguments, **keywords)
    if arguments and isinstance(arguments[0], int):
        return torch.empty(*arguments, dtype=torch.uint8, device=device).untyped_storage()
    return UntypedStorage(*arguments).to(device=device)


def _to(original: Function) -> Function:
    def wrapper(self: UntypedStorage, *, device: Any, non_blocking: bool = False) -> UntypedStorage:
        return _as_bytes(self).to(real(device), non_blocking=non_blocking).untyped_storage()

    return wrapper


def _hpu(original: Function) -> Function:
    def wrapper(self: UntypedStorage, device: Any = None, non_blocking: bool = False) -> UntypedStorage:
        return self.to(device="hpu" if device is None else device, non_blocking=non_blocking)

    return wrapper


def _cpu(original: Function) -> Function:
    def wrapper(self: UntypedStorage) -> UntypedStorage:
        return _as_bytes(self).cpu().untyped_storage()

    return wrapper


def _is_hpu(storage: UntypedStorage) -> bool:
    return storage.is_cuda if card.is_gpu() else _as_bytes(storage).device is card.device()


def install() -> None:
    assign(UntypedStorage, "__new__", staticmethod(_new))
    wrap(UntypedStorage, "to", _to)
    wrap(UntypedStorage, "hpu", _hpu)
    wrap(UntypedStorage, "cpu", _cpu)
    assign(UntypedStorage, "is_hpu", property(_is_hpu))
    assign(torch.TypedStorage, "is_hpu", property(lambda storage: storage._untyped_storage.is_hpu))
