"""A tensor on the card can be compared with one on the host, as in `predictions == labels`. CUDA refuses that."""

from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime import card
from hpex_hidet.gaudi._patches.replacing import Function, wrap

_COMPARISONS = {Tensor: ("__eq__", "__ne__", "eq", "ne", "equal"), torch: ("eq", "ne", "equal")}


def _lie_on_card_and_host(operands: tuple[Any, ...]) -> bool:
    devices = {operand.device for operand in operands if isinstance(operand, Tensor)}
    return len(devices) == 2 and devices == {card.device(), torch.device("cpu")}


def _comparison(original: Function) -> Function:
    def wrapper(*operands: Any, **keywords: Any) -> Any:
        try:
            return original(*operands, **keywords)
        except RuntimeError:
            if not _lie_on_card_and_host(operands):
                raise
        return original(*(operand.to(card.device()) for operand in operands), **keywords)

    return wrapper


def install() -> None:
    if torch.backends.cuda.is_built():
        for owner, names in _COMPARISONS.items():
            for name in names:
                wrap(owner, name, _comparison)
