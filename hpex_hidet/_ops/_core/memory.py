"""Whether a tensor still has its memory. FSDP frees a parameter's storage, and leaves its shape as it was."""

from collections.abc import Mapping
from operator import mul
from typing import Any

import torch
from torch import Tensor


def is_whole(tensor: Tensor) -> bool:
    if (span := tensor.numel()) and not tensor.is_contiguous():
        strides = tensor.stride()
        span = sum(map(mul, tensor.shape, strides)) - sum(strides) + 1
    return not span or (tensor.storage_offset() + span) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def check(arguments: Mapping[str, Any]) -> None:
    """Of every tensor among them, in lists too."""
    for name, value in arguments.items():
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and torch._C._has_storage(tensor) and not is_whole(tensor):
                raise ValueError(
                    f"{name} must have memory for its shape {list(tensor.shape)}, but its storage has been freed or "
                    f"cut to {tensor.untyped_storage().nbytes()} bytes"
                )
