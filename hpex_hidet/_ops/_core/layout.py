"""Describes strided tensors to the kernels, which read them in place when the last axis is dense."""

import functools
from collections.abc import Sequence

from torch import Tensor

from hpex_hidet._runtime.device import Device

Axes = tuple[int, int, int]
"""One number for each of three axes, the innermost first."""

NO_ROWS = 1, 1, 0, 0, 0
"""The `Rows` argument of an absent tensor, or of one row that serves for all."""

_BYTES_PER_WORKER = 1 << 15  # less than this is done sooner than another thread can be woken


@functools.lru_cache(maxsize=1024)
def fold_axes(sizes: tuple[int, ...], *strides: tuple[int, ...]) -> tuple[Axes, ...] | None:
    """Merges the axes that every tensor steps through evenly, to give three sizes and each tensor's three strides.

    The arguments have the outermost axis first, as torch does. None if more than three axes remain.
    """
    axes: list[list[int]] = []
    for size, *steps in reversed(list(zip(sizes, *strides, strict=True))):
        if size == 1:
            continue
        if axes and steps == [axes[-1][0] * step for step in axes[-1][1:]]:
            axes[-1][0] *= size
        else:
            axes.append([size, *steps])
    if len(axes) > 3:
        return None
    inner, middle, outer = axes + [[1] + [0] * len(strides)] * (3 - len(axes))
    return tuple(zip(inner, middle, outer, strict=True))


def with_dense_rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 or tensor.shape[-1] == 1 else tensor.contiguous()


def as_rows(tensor: Tensor, rows: int, width: int) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor, or a copy if a kernel cannot read it in place, and its `Rows` argument."""
    if not tensor.is_contiguous():
        folded = fold_axes(tensor.shape[:-1], tensor.stride()[:-1])
        if folded and (tensor.stride(-1) == 1 or width == 1):
            return tensor, (*folded[0][:2], *folded[1])
        tensor = tensor.contiguous()
    return tensor, (rows, 1, width, 0, 0)


def broadcast_rows(tensor: Tensor | None, shape: Sequence[int], rows: int) -> tuple[Tensor | None, tuple[int, ...]]:
    """As `as_rows`, for a tensor that broadcasts to the shape."""
    if tensor is None:
        return None, NO_ROWS
    if tensor.shape[-1:] != shape[-1:]:
        tensor = tensor.expand(*tensor.shape[:-1], shape[-1])
    tensor = with_dense_rows(tensor)
    readable, strides = as_rows(expanded := tensor.expand(shape), rows, shape[-1])
    return tensor if readable is expanded else readable, strides


def aligned(device: Device, *tensors: Tensor | None) -> bool:
    """Whether every row starts on a 16-byte boundary and is a multiple of 16 bytes long.

    CPU programs take any address, so there it is always true and one program serves both cases.
    """
    if device.target.is_cpu:
        return True
    bits = 0
    for tensor in tensors:
        if tensor is not None:
            bits |= tensor.data_ptr() | _row_steps(tensor.shape, tensor.stride()) * tensor.itemsize
    return bits % 16 == 0


@functools.lru_cache(maxsize=1024)
def _row_steps(shape: Sequence[int], strides: Sequence[int]) -> int:
    """The bitwise or of the row length and of each step from one row to another."""
    bits = shape[-1] if shape else 1
    for size, stride in zip(shape[:-1], strides, strict=False):
        bits |= stride if size > 1 else 0
    return bits


def cpu_workers(device: Device, tensor: Tensor) -> int:
    """How many threads should share a memory-bound pass over the tensor. CUDA programs ignore it."""
    wanted = tensor.nbytes // _BYTES_PER_WORKER
    return min(wanted, device.processors()) if wanted > 1 else 1
