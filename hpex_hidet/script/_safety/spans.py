"""Which bytes a tensor has."""

import functools
import math
from collections.abc import Sequence

import numpy
from torch import Tensor


def _reach(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True)) + 1


def extent_of(tensor: Tensor) -> tuple[int, int]:
    """The address of its first byte, and the one after its last."""
    start = tensor.data_ptr()
    return start, start + (_reach(tensor.shape, tensor.stride()) * tensor.itemsize if tensor.numel() else 0)


@functools.lru_cache(1024)
def overlaps_itself(sizes: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    if 0 in sizes:
        return False
    axes, covered = sorted((stride, size) for stride, size in zip(strides, sizes, strict=True) if size > 1), 1
    for stride, size in axes:
        if stride < covered:
            break
        covered += (size - 1) * stride
    else:
        return False
    if math.prod(sizes) > _reach(sizes, strides):
        return True
    offsets = numpy.zeros(1, numpy.int64)  # its axes interleave, which is rare
    for stride, size in axes:
        offsets = numpy.add.outer(numpy.arange(size) * stride, offsets).ravel()
    return len(numpy.unique(offsets)) < len(offsets)


def _within_period(tensor: Tensor, period: int) -> int:
    """How many bytes it covers, if steps of whole periods count for nothing."""
    steps = [stride * tensor.itemsize % period for stride in tensor.stride()]
    return _reach(tensor.shape, steps) - 1 + tensor.itemsize


def are_apart(a: Tensor, b: Tensor) -> bool:
    """Whether they plainly have no byte in common, as two blocks of one matrix's columns do not."""
    (a_start, a_end), (b_start, b_end) = extent_of(a), extent_of(b)
    if max(a_start, b_start) >= min(a_end, b_end):
        return True
    periods = {stride * tensor.itemsize for tensor in (a, b) for stride in tensor.stride() if stride}
    return any(_within_period(a, p) <= (b_start - a_start) % p <= p - _within_period(b, p) for p in periods)
