"""A saved tensor returns to its side.

Its storage is tagged "cpu", so that the file opens anywhere. The side goes in its metadata, which plain torch ignores.
"""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime.sides import CARD
from hpex_hidet.gaudi._alias import is_the_card
from hpex_hidet.gaudi._patches.replacing import Function, wrap
from hpex_hidet.gaudi._sides import marks

_ON_CARD = "hpu"
_map_location: ContextVar[Any] = ContextVar("map_location", default=None)


def _getting_metadata(original: Function) -> Function:
    return lambda tensor: original(tensor) | ({_ON_CARD: True} if marks.is_on_card(tensor) else {})


def _setting_metadata(original: Function) -> Function:
    def wrapper(tensor: Tensor, metadata: dict[str, bool]) -> None:
        original(tensor, metadata)
        location = _map_location.get()
        if isinstance(location, dict):
            location = location.get("hpu:0", location.get("hpu"))
        if metadata.get(_ON_CARD) and (location is None or is_the_card(location)):
            marks.put(tensor, CARD)

    return wrapper


def _loading(original: Function) -> Function:
    def wrapper(file: Any, map_location: Any, *arguments: Any, **keywords: Any) -> Any:
        token = _map_location.set(map_location)
        try:
            return original(file, map_location, *arguments, **keywords)
        finally:
            _map_location.reset(token)

    return wrapper


def install() -> None:
    wrap(torch._utils, "get_tensor_metadata", _getting_metadata)
    wrap(torch._utils, "set_tensor_metadata", _setting_metadata)
    for name in ("_load", "_legacy_load"):
        wrap(torch.serialization, name, _loading)
