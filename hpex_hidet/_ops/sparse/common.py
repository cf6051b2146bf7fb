"""What the sparse ops share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.sparse.schedule import Index
from hpex_hidet._ops._core import checks
from hpex_hidet._runtime.plans import Plan

INDEX_NAMES: dict[torch.dtype, Index] = {torch.int32: "int32", torch.int64: "int64"}
INDICES = tuple(INDEX_NAMES)

_MOST_SCAN_BLOCKS = 1024  # each reads the partial sums of all before it


def is_vector(name: str, tensor: Tensor, beside: Tensor, dtypes: tuple[torch.dtype, ...] = INDICES) -> None:
    if tensor.dtype not in dtypes or tensor.device != beside.device or tensor.dim() != 1:
        checks.has_dtype(name, tensor, dtypes)
        checks.is_beside(name, tensor, beside)
        raise ValueError(f"{name} must have one axis, got shape {list(tensor.shape)}")


def fits(name: str, count: int, what: str = "elements") -> None:
    """A symbolic size is checked when the op runs."""
    if isinstance(count, int) and not 0 <= count <= checks.MAX_EXTENT:
        raise ValueError(f"{name} must have from 0 to 2**30 {what}, got {count}")


def scratch(beside: Tensor, count: int) -> Tensor:
    return beside.new_empty(count, dtype=torch.int32)


def scratches(beside: Tensor, *counts: int) -> Sequence[Tensor]:
    """A view takes far less time than an allocation."""
    return scratch(beside, sum(counts)).unsafe_split_with_sizes(counts)


def scan_workers(chosen: Plan[Any], count: int) -> int:
    most = chosen.device.processors() if chosen.device.target.is_cpu else _MOST_SCAN_BLOCKS
    return min(ceil_div(count + 1, chosen.schedule.tile), most)


def links_in_order() -> int:
    """Whether a gradient on CUDA must add repeats in a fixed order. The CPU always does."""
    return int(torch.are_deterministic_algorithms_enabled())
