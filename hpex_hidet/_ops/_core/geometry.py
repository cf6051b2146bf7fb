"""A tensor as plain data, from which another like it can be made."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core.family import without_broadcast

_DRAWN = 250_007  # longer tensors repeat their values, at a period that no row or tile shares


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def count_from(value: Any) -> int:
    """For what a file held."""
    if type(value) is not int or not 0 <= value < 2**63:
        raise ValueError(f"expected a count, got {value!r:.40}")
    return value


class Noise:
    """Seeded normal values, which leave torch's own generators alone."""

    def __init__(self, place: torch.device) -> None:
        self._values = torch.randn(2 * _DRAWN, generator=torch.Generator().manual_seed(0)).to(place)
        self._start = 0

    def take(self, count: int, dtype: torch.dtype, is_positive: bool = False) -> Tensor:
        self._start = (self._start + 7919) % _DRAWN
        block = self._values[self._start :][: min(count, _DRAWN)]
        block = (block.abs() if is_positive else block).to(dtype)
        taken = block.new_empty(count)
        for part in taken.split(_DRAWN):
            part.copy_(block[: len(part)])
        return taken


class Geometry(NamedTuple):
    """What stands for a tensor."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    """Elements past a 16-byte boundary."""
    values: bytes | None
    """Compressed, and kept only where they steer the work or must be valid."""

    @classmethod
    def of(cls, tensor: Tensor, keeps_values: bool) -> "Geometry":
        values = None
        if keeps_values and tensor.numel():
            own = without_broadcast(tensor.detach())
            memory = bytearray(own.numel() * own.itemsize)
            torch.frombuffer(memory, dtype=own.dtype).view(own.shape).copy_(own)
            values = zlib.compress(memory, level=1)
        return cls(
            tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.data_ptr() % 16 // tensor.itemsize, values
        )

    @property
    def nbytes(self) -> int:
        own_sizes = [size for size, stride in zip(self.shape, self.strides, strict=True) if stride]
        return torch.Size(own_sizes).numel() * self.dtype.itemsize

    def tensor(self, place: torch.device, noise: Noise | None) -> Tensor:
        """Without `noise`, values that were not kept are left unset, and their memory untouched."""
        last = sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        count = self.offset + last + 1
        memory = noise.take(count, self.dtype) if noise else torch.empty(count, dtype=self.dtype, device=place)
        tensor = memory.as_strided(self.shape, self.strides, self.offset)
        if self.values:
            values = bytearray(zlib.decompressobj().decompress(self.values, self.nbytes))
            own = without_broadcast(tensor)
            own.copy_(torch.frombuffer(values, dtype=self.dtype).view(own.shape))
        return tensor


def copy_alike(tensor: Tensor) -> Tensor:
    """With the same strides and alignment, since they can decide which program runs."""
    copy = Geometry.of(tensor, keeps_values=False).tensor(tensor.device, noise=None)
    without_broadcast(copy).copy_(without_broadcast(tensor.detach()))
    return copy
