"""Autocast for "hpu" is the card's, with Gaudi's default of bfloat16. So is `GradScaler`."""

from typing import Any

import torch

from hpex_hidet import hpu
from hpex_hidet.gaudi._alias import real_type
from hpex_hidet.gaudi._patches.replacing import Function, assign, translate, wrap


def _is_hpu(device_type: object) -> bool:
    return isinstance(device_type, str) and device_type.partition(":")[0] == "hpu"


def _getting_dtype(original: Function) -> Function:
    return lambda device_type: (
        hpu.get_autocast_hpu_dtype() if _is_hpu(device_type) else original(real_type(device_type))
    )


def _setting(set_for_hpu: Function) -> Function:
    def make_wrapper(original: Function) -> Function:
        def wrapper(*arguments: Any, **keywords: Any) -> None:
            if arguments and _is_hpu(arguments[0]):
                return set_for_hpu(*arguments[1:], **keywords)
            return original(*map(real_type, arguments), **keywords)

        return wrapper

    return make_wrapper


def _region(original: Function) -> Function:
    def wrapper(
        self: Any, device_type: str, dtype: torch.dtype | None = None, *arguments: Any, **keywords: Any
    ) -> None:
        if dtype is None and _is_hpu(device_type):
            dtype = hpu.get_autocast_hpu_dtype()
        original(self, real_type(device_type), dtype, *arguments, **keywords)

    return wrapper


def install() -> None:
    wrap(torch.autocast, "__init__", _region)
    wrap(torch, "get_autocast_dtype", _getting_dtype)
    wrap(torch, "set_autocast_dtype", _setting(hpu.set_autocast_hpu_dtype))
    wrap(torch, "set_autocast_enabled", _setting(hpu.set_autocast_hpu_enabled))
    translate(torch, "is_autocast_enabled", "device_type", real_type, position=0)
    for name in ("get_autocast_dtype", "set_autocast_dtype", "set_autocast_enabled", "is_autocast_enabled"):
        assign(torch._C, name, getattr(torch, name))  # dynamo knows them by these names
    translate(torch.amp.GradScaler, "__init__", "device", real_type)
    for name in ("custom_fwd", "custom_bwd"):
        translate(torch.amp.autocast_mode, name, "device_type", real_type)
        assign(torch.amp, name, getattr(torch.amp.autocast_mode, name))
