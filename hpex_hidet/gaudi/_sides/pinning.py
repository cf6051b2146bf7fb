"""There is no copy to speed up, so pinning only leaves a mark."""

from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, dataloader
from torch.utils.data._utils.pin_memory import pin_memory

from hpex_hidet.gaudi._alias import is_the_card
from hpex_hidet.gaudi._patches.replacing import Function, wrap
from hpex_hidet.gaudi._sides import marks


def _pin_memory(original: Function) -> Function:
    def wrapper(self: Tensor, device: Any = None) -> Tensor:
        if device is not None and not is_the_card(device):
            return original(self, device)
        if marks.is_pinned(self) or marks.is_on_card(self):
            return self
        marks.pin(copy := self.clone())
        return copy

    return wrapper


def _is_pinned(original: Function) -> Function:
    return lambda self, device=None: marks.is_pinned(self) or original(self, device)


def _iterating(original: Function) -> Function:
    """Torch's own pinning needs an accelerator, and warns without one."""

    def wrapper(self: Any, loader: DataLoader[Any]) -> None:
        self._pins_for_the_card = vars(loader).get("pin_memory", False)
        vars(loader)["pin_memory"] = False
        try:
            original(self, loader)
        finally:
            vars(loader)["pin_memory"] = self._pins_for_the_card

    return wrapper


def _next_batch(original: Function) -> Function:
    return lambda self: pin_memory(original(self)) if self._pins_for_the_card else original(self)


def install() -> None:
    wrap(Tensor, "pin_memory", _pin_memory)
    wrap(Tensor, "is_pinned", _is_pinned)
    wrap(dataloader._BaseDataLoaderIter, "__init__", _iterating)
    wrap(dataloader._BaseDataLoaderIter, "__next__", _next_batch)
