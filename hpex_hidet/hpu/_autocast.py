"""Autocast on "hpu" is autocast on the real device, with Gaudi's default of bfloat16."""

import torch

from hpex_hidet._runtime import card, sides

_dtype_while_off = torch.bfloat16


def _device_type() -> str:
    return "cuda" if card.is_gpu() else sides.CARD_NAME


# What `torch.compiler.assume_constant_result` does, without importing the compiler. Models ask in `forward`.
_device_type._dynamo_marked_constant = True  # type: ignore[attr-defined]


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.bfloat16, torch.float16]


def is_autocast_hpu_enabled() -> bool:
    return torch.is_autocast_enabled(_device_type())


def get_autocast_hpu_dtype() -> torch.dtype:
    return torch.get_autocast_dtype(_device_type()) if is_autocast_hpu_enabled() else _dtype_while_off


def set_autocast_hpu_enabled(enabled: bool) -> None:
    """Turn it off before an optimizer's step, as you would leave `torch.autocast`: it keeps copies of the weights."""
    dtype = get_autocast_hpu_dtype()
    torch.set_autocast_enabled(_device_type(), bool(enabled))
    if enabled:
        torch.set_autocast_dtype(_device_type(), dtype)
    else:
        torch.clear_autocast_cache()


def set_autocast_hpu_dtype(dtype: torch.dtype) -> None:
    global _dtype_while_off
    if dtype not in get_amp_supported_dtype():
        raise ValueError(f"dtype must be torch.bfloat16 or torch.float16, got {dtype}")
    _dtype_while_off = dtype
    if is_autocast_hpu_enabled():
        torch.clear_autocast_cache()
        torch.set_autocast_dtype(_device_type(), dtype)
