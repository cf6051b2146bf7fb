"""What rounding left off a 16-bit float, as an int16 that counts 65,536ths of its last place."""

import torch
from torch import Tensor

NARROW = frozenset({torch.bfloat16, torch.float16})
"""The dtypes that need one."""


def new(value: Tensor) -> Tensor:
    return torch.zeros_like(value, dtype=torch.int16)


def _last_place(value: Tensor) -> Tensor:
    limits = torch.finfo(value.dtype)
    size = value.float().abs().nan_to_num(0).clamp(max=2.0**100)
    power = (size.view(torch.int32) & 0x7F800000).view(torch.float32)
    return (power.clamp(min=limits.smallest_normal) if value.dtype is torch.float16 else power) * limits.eps


def joined(value: Tensor, remainder: Tensor) -> Tensor:
    return value.float() + remainder.float() / 65536 * _last_place(value) if value.dtype in NARROW else value


def left_off(exact: Tensor, rounded: Tensor) -> Tensor:
    count = (exact - rounded) / _last_place(rounded) * 65536
    return count.nan_to_num(0).round().clamp(-32768, 32767)
