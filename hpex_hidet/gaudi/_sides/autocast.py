"""Autocast for one side leaves the other's tensors alone.

Torch has one state for the CPU. It is on while either side's is, and `ops.cpp` then gives each op its own side's.
"""

import sys
from typing import Any

import torch

from hpex_hidet._runtime import sides
from hpex_hidet._runtime.sides import CARD, CARD_NAME, HOST
from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._alias import real_type
from hpex_hidet.gaudi._patches.replacing import Function, assign, wrap
from hpex_hidet.gaudi._sides import marks

_HOST_NAME = "".join("cpu")
"""The program's "cpu", known by identity. A library's may mean the card, so it covers both sides."""

_is_enabled, _set_enabled = torch.is_autocast_enabled, torch.set_autocast_enabled
_get_dtype, _set_dtype = torch.get_autocast_dtype, torch.set_autocast_dtype


def _name(device_type: Any) -> Any:
    """For a wrapper to call, as it looks at the wrapper's caller."""
    is_hosts = (
        device_type == "cpu" and device_type is not CARD_NAME and _callers.sees_a_gaudi(sys._getframe(2).f_globals)
    )
    return _HOST_NAME if is_hosts else device_type


def _side(name: Any) -> torch.device | None:
    return HOST if name is _HOST_NAME else CARD if real_type(name) is CARD_NAME else None


def _change(side: torch.device, dtype: torch.dtype | None) -> None:
    host, card = (dtype if one is side else sides.autocast_dtype(one) for one in (HOST, CARD))
    _set_enabled("cpu", bool(card or host))
    _set_dtype("cpu", card or host or _get_dtype("cpu"))
    marks.set_autocast(None if host is card else (host, card))


def _asking_if_enabled(original: Function) -> Function:
    def wrapper(*arguments: Any, **keywords: Any) -> bool:
        side = _side(_name(arguments[0] if arguments else keywords.get("device_type")))
        return bool(sides.autocast_dtype(side)) if side else original(*arguments, **keywords)

    return wrapper


def _asking_for_dtype(original: Function) -> Function:
    def wrapper(device_type: str) -> torch.dtype:
        side = _side(_name(device_type))
        return (side and sides.autocast_dtype(side)) or original(device_type)

    return wrapper


def _enabling(original: Function) -> Function:
    def wrapper(*arguments: Any, **keywords: Any) -> None:
        if len(arguments) == 2 and (side := _side(_name(arguments[0]))) and arguments[0] == "cpu":
            return _change(side, (sides.autocast_dtype(side) or _get_dtype("cpu")) if arguments[1] else None)
        return original(*arguments, **keywords)

    return wrapper


def _setting_dtype(original: Function) -> Function:
    def wrapper(device_type: str, dtype: torch.dtype) -> None:
        side = _side(_name(device_type)) if device_type == "cpu" else None
        if side is None or not _is_enabled("cpu"):
            original(device_type, dtype)
        elif sides.autocast_dtype(side):
            _change(side, dtype)

    return wrapper


def _making_a_region(original: Function) -> Function:
    def wrapper(self: Any, device_type: str, *arguments: Any, **keywords: Any) -> None:
        original(self, _name(device_type), *arguments, **keywords)

    return wrapper


def _entering(original: Function) -> Function:
    """A region for both sides ends their difference, until it is left."""

    def wrapper(self: Any) -> Any:
        self.outer_dtypes = sides.autocast.dtypes
        if self.device == "cpu" and not _side(self.device):
            marks.set_autocast(None)
        return original(self)

    return wrapper


def _leaving(original: Function) -> Function:
    def wrapper(self: Any, *exception: Any) -> Any:
        result = original(self, *exception)
        if self.device == "cpu" and not _side(self.device):
            marks.set_autocast(self.outer_dtypes)
        return result

    return wrapper


def install() -> None:
    wrap(torch.autocast, "__init__", _making_a_region)
    wrap(torch.autocast, "__enter__", _entering)
    wrap(torch.autocast, "__exit__", _leaving)
    functions = {
        "is_autocast_enabled": _asking_if_enabled,
        "get_autocast_dtype": _asking_for_dtype,
        "set_autocast_enabled": _enabling,
        "set_autocast_dtype": _setting_dtype,
    }
    for name, make_wrapper in functions.items():
        wrap(torch, name, make_wrapper)
        assign(torch._C, name, getattr(torch, name))  # dynamo knows them by these names
