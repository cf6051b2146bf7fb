"""To the program, a tensor on the card is on neither the CPU nor CUDA, however it asks."""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from hpex_hidet import hpu
from hpex_hidet._runtime import card, sides
from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._patches.device_objects import is_card
from hpex_hidet.gaudi._patches.replacing import Function, wrap, wrap_getter
from hpex_hidet.gaudi._sides import marks
from hpex_hidet.hpu._untraced import never_compiled


@never_compiled
def _is_hpu(tensor: Tensor) -> bool:
    return marks.is_on_card(tensor) if sides.are_apart and not is_fake(tensor) else is_card(tensor.device)


def _hpu(self: Tensor, device: Any = None, non_blocking: bool = False, **keywords: Any) -> Tensor:
    return self.to("hpu" if device is None else device, non_blocking=non_blocking, **keywords)


def cards_answer(name: str) -> bool:
    """For the program, `is_cpu`, `is_cuda` or `is_hpu` of a tensor on the card."""
    return name.removeprefix("is_") in _callers.card_names


def _flag(name: str, original: Function) -> Function:
    return lambda self: (
        cards_answer(name) if _callers.question(sys._getframe(1), name) and _is_hpu(self) else original(self)
    )


def _get_device(original: Function) -> Function:
    return lambda self: 0 if _callers.sees_a_gaudi(sys._getframe(1).f_globals) and _is_hpu(self) else original(self)


def _type(original: Function) -> Function:
    """Names such as "torch.FloatTensor" say where a tensor is, as well as its dtype."""

    def wrapper(self: Tensor, dtype: Any = None, *arguments: Any, **keywords: Any) -> Any:
        is_program = _callers.sees_a_gaudi(sys._getframe(1).f_globals)
        if dtype is None:
            name = original(self)
            is_renamed = is_program and isinstance(name, str) and self.layout is torch.strided and _is_hpu(self)
            return f"torch.hpu.{name.rpartition('.')[2]}" if is_renamed else name
        name = dtype if isinstance(dtype, str) else getattr(dtype, "__name__", "")
        if name.startswith("torch.hpu.") or (name and dtype is getattr(hpu, name, None)):
            return original(self.to(card.device()), f"torch.{'cuda.' * card.is_gpu()}{name.rpartition('.')[2]}")
        return original(self.cpu() if name and is_program and sides.are_apart else self, dtype, *arguments, **keywords)

    return wrapper


def install() -> None:
    Tensor.is_hpu, Tensor.hpu = property(_is_hpu), _hpu  # type: ignore[attr-defined]
    for name in ("is_cpu", "is_cuda"):
        wrap_getter(Tensor, name, partial(_flag, name))
    wrap(Tensor, "get_device", _get_device)
    wrap(Tensor, "type", _type)
