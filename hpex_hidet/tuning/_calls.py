"""A call of one of our ops as plain data, from which it can be made again on scratch tensors."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops.family import without_broadcast
from hpex_hidet._runtime.recording import OpCall

MULTI_TENSOR = "multi_tensor"

_DRAWN = 250_007  # longer tensors repeat their values, at a period that no row or tile shares


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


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


class Call(NamedTuple):
    op: str
    arguments: tuple[Any, ...]
    """With a `Geometry` for each tensor, and a tuple for each list.
    For `MULTI_TENSOR`: the rule, its dtypes, its sizes and its settings."""
    deterministic: bool

    @classmethod
    def of(cls, call: OpCall) -> "Call":
        describe = _describe_rule if call.op == MULTI_TENSOR else _describe_arguments
        return cls(call.op, describe(call), torch.are_deterministic_algorithms_enabled())

    def scratch_arguments(self, place: torch.device, noise: Noise | None) -> list[Any]:
        def scratch(value: Any) -> Any:
            if isinstance(value, Geometry):
                return value.tensor(place, noise)
            return [*map(scratch, value)] if isinstance(value, tuple) else value

        return [*map(scratch, self.arguments)]

    @property
    def geometries(self) -> list[Geometry]:
        values = (one for value in self.arguments for one in (value if type(value) is tuple else [value]))
        return [value for value in values if isinstance(value, Geometry)]

    def named(self, arguments: Sequence[Any] | None = None) -> dict[str, Any]:
        return _named(self.op, self.arguments if arguments is None else arguments)

    @property
    def written(self) -> list[str]:
        """The arguments that the op changes in place."""
        named = self.named()
        return [one.name for one in _parameters(self.op) if one.is_write and named[one.name] is not None]


def _parameters(op: str) -> list[torch.Argument]:
    return list(getattr(torch.ops.hpex_hidet, op).default._schema.arguments)


def _named(op: str, arguments: Sequence[Any]) -> dict[str, Any]:
    return {parameter.name: value for parameter, value in zip(_parameters(op), arguments, strict=True)}


def needs_values(op: str, name: str, dtype: torch.dtype) -> bool:
    """Integers must be valid, unless they are only copied: millions of them take seconds to compress."""
    return not dtype.is_floating_point and (op, name) != ("permute_segments", "indices")


def _describe_arguments(call: OpCall) -> tuple[Any, ...]:
    def describe(name: str, value: Any) -> Any:
        if isinstance(value, Tensor):
            return Geometry.of(value, name == "attn_mask" or needs_values(call.op, name, value.dtype))
        return tuple(describe(name, one) for one in value) if isinstance(value, list) else value

    return tuple(describe(name, value) for name, value in _named(*call).items())


def _describe_rule(call: OpCall) -> tuple[Any, ...]:
    rule, columns, settings = call.arguments
    return rule, tuple(c[0].dtype for c in columns), tuple(map(Tensor.numel, columns[0])), tuple(settings.values())
