"""Each tensor knows its side, and the other ways of moving one copy as `to` does."""

from typing import Any

import torch
from torch import Tensor, UntypedStorage

from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi._alias import true_type
from hpex_hidet.gaudi._patches.replacing import Function, wrap, wrap_getter
from hpex_hidet.gaudi._sides import marks
from hpex_hidet.gaudi._sides.transfers import sees_one_cpu


def _device(original: Function) -> Function:
    def getter(self: Tensor) -> Any:
        truth = original(self)
        is_cpu = type(truth) is torch.device and true_type(truth) == "cpu"
        return marks.side_of(self) if is_cpu and not sees_one_cpu() else truth

    return getter


def _cpu(original: Function) -> Function:
    def wrapper(self: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        tensor = self.to(HOST, **keywords) if marks.is_on_card(self) and not arguments else self
        return original(tensor, *arguments, **keywords)

    return wrapper


def _type_as(original: Function) -> Function:
    def wrapper(self: Tensor, other: Tensor) -> Tensor:
        crosses = isinstance(other, Tensor) and marks.is_on_card(self) != marks.is_on_card(other)
        return self.to(other) if crosses else original(self, other)

    return wrapper


def _numpy(original: Function) -> Function:
    def wrapper(self: Tensor, *, force: bool = False) -> Any:
        return original(self.detach().cpu() if force else self, force=force)

    return wrapper


def _storages_device(original: Function) -> Function:
    """`copy.deepcopy` of a tensor makes its new storage there."""

    def getter(self: UntypedStorage) -> torch.device:
        if true_type(truth := original(self)) != "cpu" or sees_one_cpu():
            return truth
        return CARD if marks.is_storage_on_card(self) else HOST

    return getter


def install() -> None:
    wrap_getter(Tensor, "device", _device)
    wrap(Tensor, "cpu", _cpu)
    wrap(Tensor, "type_as", _type_as)
    wrap(Tensor, "numpy", _numpy)
    wrap_getter(UntypedStorage, "device", _storages_device)
