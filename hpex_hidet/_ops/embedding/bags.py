"""A lookup's bags of indices: checking them, and handing them to a kernel."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.embedding.schedule import KEY_SHIFT, PRUNED, BagProblem, Integer
from _hpex_kernels.kernel import Target
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.arguments import Arguments
from hpex_hidet._ops._core.checks import MAX_EXTENT
from hpex_hidet._ops.embedding.tables import Tables, describe
from hpex_hidet._runtime.device import Device

INTEGER_NAMES: dict[torch.dtype, Integer] = {torch.int32: "int32", torch.int64: "int64"}
_INTEGERS = tuple(INTEGER_NAMES)


def is_vector(name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...] = _INTEGERS) -> None:
    checks.has_dtype(name, tensor, dtypes)
    if tensor.dim() != 1:
        raise ValueError(f"{name} must have one axis, got shape {list(tensor.shape)}")


def alignment_of(device: Device, tables: Tables, *tensors: Tensor) -> int:
    """In elements. CPU programs take any address, so there one program serves all."""
    if device.target.is_cpu:
        return 1
    skews = [skew // tensor.itemsize for tensor in tensors if (skew := tensor.data_ptr() % 16)]
    return math.gcd(tables.alignment, *skews)


def index_counts(tables: Tables, batch: int) -> range:
    """How many indices there may be. Each bag that is a single index needs that, and an entry of its own."""
    return range((tables.last_single + 1) * batch, MAX_EXTENT - tables.singles * batch + 1)


class Layout(NamedTuple):
    """The arguments that the three ops share."""

    indices: Tensor
    offsets: Tensor
    weights_offsets: Tensor
    D_offsets: Tensor
    kernel_mode: Tensor | None

    @classmethod
    def of(cls, call: Arguments) -> "Layout":
        return cls(*(getattr(call, name) for name in cls._fields))

    def check(self, beside: Tensor, indice_weights: Tensor | None) -> int:
        """Checks all but the tensors' values, and returns the batch size."""
        for name, tensor in zip(self._fields, self, strict=True):
            if tensor is not None:
                is_vector(name, tensor)
        checks.is_beside("indices", self.indices, beside)
        checks.is_beside("offsets", self.offsets, beside)
        if (tables := self.D_offsets.shape[0] - 1) < 1:
            raise ValueError(f"D_offsets must have at least 2 entries, got {tables + 1}")
        if not tables <= (starts := self.weights_offsets.shape[0]) <= tables + 1:
            raise ValueError(f"weights_offsets must have an entry for each of the {tables} tables, got {starts}")
        if self.kernel_mode is not None:
            checks.has_shape("kernel_mode", self.kernel_mode, (tables,))
        if self.offsets.shape[0] == 0:
            raise ValueError("offsets must have one entry more than there are bags, got none")
        if indice_weights is not None:
            checks.has_dtype("indice_weights", indice_weights)
            checks.has_shape("indice_weights", indice_weights, self.indices.shape)
            checks.is_beside("indice_weights", indice_weights, beside)
        return (self.offsets.shape[0] - 1) // tables

    def read(self, target: Target, size: int, shape: Sequence[int]) -> "Bags":
        """`size` is that of the weights, and `shape` that of the output."""
        tables = describe(self.weights_offsets, self.D_offsets, self.kernel_mode, size, target, self.indices.device)
        batch, columns = shape
        positions, counts = self.indices.shape[0], index_counts(tables, batch)
        if columns != tables.columns:
            raise ValueError(f"total_D must be the last of D_offsets, {tables.columns}, got {columns}")
        if positions < counts.start:
            raise ValueError(f"indices must have at least {counts.start} entries for this kernel_mode, got {positions}")
        if positions not in counts or self.offsets.shape[0] > MAX_EXTENT:
            count = max(positions + tables.singles * batch, self.offsets.shape[0])
            raise ValueError(f"indices and offsets may have at most 2**30 entries, got {count}")
        if batch * columns > 1 << KEY_SHIFT:
            raise ValueError(f"the batch size times total_D may be at most 2**{KEY_SHIFT}, got {batch * columns}")
        return Bags(tables, self.indices.contiguous(), self.offsets.contiguous(), batch)


class Bags(NamedTuple):
    tables: Tables
    indices: Tensor
    offsets: Tensor
    batch: int

    def problem(self, weighted: bool, mean: bool) -> BagProblem:
        return BagProblem(INTEGER_NAMES[self.indices.dtype], INTEGER_NAMES[self.offsets.dtype], weighted, mean)

    @property
    def segments(self) -> int:
        return len(self.tables.features) * self.batch

    def parameters(self, indice_weights: Tensor | None) -> dict[str, Any]:
        """The kernels' `Bags`."""
        return {
            "records": self.tables.feature_records,
            "indices": self.indices,
            "offsets": self.offsets,
            "scales": None if indice_weights is None else indice_weights.float().contiguous(),
            "tables": len(self.tables.features),
            "singles": self.tables.singles,
            "batch": self.batch,
            "segments": self.segments,
            "positions": self.indices.shape[0],
            "pitch": self.tables.columns,
        }

    def check_values(self) -> None:
        """Slow: it names what the CPU's kernel objected to, or stands in for that kernel's checks."""
        offsets, count = self.offsets[: self.segments + 1].long(), len(self.indices)
        if self.tables.singles < len(self.tables.features):
            if len(outside := offsets[(offsets < 0) | (offsets > count)]):
                raise ValueError(f"offsets must be from 0 to {count}, the number of indices, got {int(outside[0])}")
            if len(falls := (offsets.diff() < 0).nonzero()):
                at = int(falls[0]) + 1
                raise ValueError(f"offsets must not decrease, got {int(offsets[at])} after {int(offsets[at - 1])}")
        for number, table in enumerate(self.tables.features):
            first, end = number * self.batch, (number + 1) * self.batch
            used = self.indices[first:end] if table.single >= 0 else self.indices[offsets[first] : offsets[end]]
            if len(outside := used[(used < PRUNED) | (used >= table.rows)]):
                wanted = f"rows of their table, from 0 to {table.rows - 1} in table {number}, or {PRUNED}"
                raise IndexError(f"indices must be {wanted}, got {int(outside[0])}")
