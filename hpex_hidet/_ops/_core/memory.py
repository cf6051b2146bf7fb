"""Whether a tensor still has its memory. FSDP frees a parameter's storage, and leaves its shape as it was."""

from collections.abc import Mapping
from operator import mul
from typing import Any

import torch
from torch import Tensor


def span(tensor: Tensor) -> int:
    """In elements, from its first to just past its last."""
    strides = tensor.stride()
    return sum(map(mul, tensor.shape, strides)) - sum(strides) + 1 if tensor.numel() else 0


def holds(tensor: Tensor, span: int) -> bool:
    return not span or (tensor.storage_offset() + span) * tensor.itemsize <= tensor.untyped_storage().nbytes()


def check(arguments: Mapping[str, Any]) -> None:
    """Of every tensor among them, in lists too."""
    for name, value in arguments.items():
        for tensor in value if isinstance(value, list) else [value]:
            if isinstance(tensor, Tensor) and torch._C._has_storage(tensor) and not holds(tensor, span(tensor)):
                raise ValueError(
                    f"{name} must have memory for its shape {list(tensor.shape)}, but its storage has been freed or "
                    f"cut to {tensor.untyped_storage().nbytes()} bytes"
                )
