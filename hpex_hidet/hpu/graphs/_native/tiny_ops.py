"""Torch's commonest ops in a decoding step, which take far longer to dispatch than to do. `tiny_ops.h` does them."""

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.shortcuts import FixedLaunch
from hpex_hidet.hpu.graphs._native.library import library

_MOST_ELEMENTS = 8192  # beyond which torch's wider vectors make up for its overhead
_ADDERS = {torch.float32: "add_float32", torch.bfloat16: "add_bfloat16"}


def _launch(name: str, tensors: Sequence[Tensor], sizes: Sequence[int], results: Sequence[Tensor] = ()) -> FixedLaunch:
    address = ctypes.cast(getattr(library(), name), ctypes.c_void_p).value or 0
    packed = struct.pack(f"{8 * len(tensors)}x{len(sizes)}q", *sizes)
    return FixedLaunch(address, packed, tensors, results, may_decline=True)


def _add(arguments: tuple[Any, ...]) -> FixedLaunch | None:
    a, b = arguments
    if not (
        isinstance(a, Tensor)
        and isinstance(b, Tensor)
        and (a.shape, a.dtype, hash(a.device)) == (b.shape, b.dtype, hash(b.device))
    ):
        return None
    if a.dtype not in _ADDERS or a.numel() > _MOST_ELEMENTS or not (a.is_contiguous() and b.is_contiguous()):
        return None
    total = a.new_empty(a.shape)
    return _launch(_ADDERS[a.dtype], (a, b, total), [a.numel()], [total])


def _index_copy(arguments: tuple[Any, ...]) -> FixedLaunch | None:
    """Of dense rows, which is how a cache is filled."""
    target, axis, index, source = arguments
    if not (2 <= target.dim() == source.dim() <= 4 and index.dim() == 1 and 0 < source.numel() <= _MOST_ELEMENTS):
        return None
    axis %= target.dim()
    if axis == target.dim() - 1 or not target.stride(-1) == source.stride(-1) == 1:
        return None
    axes = [
        (source.shape[n], target.stride(n) * target.itemsize, source.stride(n) * source.itemsize)
        for n in range(source.dim() - 1)
    ]
    indexed = axes.pop(axis)
    outer, inner = [(1, 0, 0), (1, 0, 0), *axes][-2:]
    sizes = *outer, *inner, *indexed, index.stride(0), target.shape[axis], source.shape[-1] * source.itemsize
    return _launch("copy_rows", (target, index, source), sizes)


FIXERS: dict[Any, Callable[[tuple[Any, ...]], FixedLaunch | None]] = {
    torch.ops.aten.add.Tensor: _add,
    torch.ops.aten.index_copy_.default: _index_copy,
}
"""Each gives what an op of ours would. Torch has already accepted arguments with this geometry."""
