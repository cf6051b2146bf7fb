"""Describes the experts' matrices to the kernels, by their addresses."""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from hpex_hidet._runtime.device import Table


class Matrices(NamedTuple):
    table: Table
    permuted: bool
    strides: tuple[int, ...]
    """Of the gates, the ups and the downs."""
    up_offset: int

    def are_aligned(self, item_bytes: int) -> bool:
        steps = [step * item_bytes for step in (*self.strides, self.up_offset)]
        return functools.reduce(operator.or_, [*self.table.words, *steps]) % 16 == 0


def _row_stride(matrices: Sequence[Tensor], dense_axis: int) -> int | None:
    """The stride of the other axis, if all have the same and this one is dense."""
    (strides, *others), shape = set(map(Tensor.stride, matrices)), matrices[0].shape
    return None if others or (strides[dense_axis] != 1 and shape[dense_axis] > 1) else strides[1 - dense_axis]


def _with_dense_rows(matrices: Sequence[Tensor], dense_axis: int) -> tuple[Sequence[Tensor], int]:
    if (stride := _row_stride(matrices, dense_axis)) is not None:
        return matrices, stride
    return [(one if dense_axis else one.T).contiguous() for one in matrices], matrices[0].shape[dense_axis]


def describe(
    gate: Sequence[Tensor], up: Sequence[Tensor], down: Sequence[Tensor], permuted: bool, inner: int
) -> Matrices:
    """Transposed views count as the other layout. Matrices without the first gate's layout are copied into it."""
    dense_axis = 0 if gate[0].stride(0) == 1 != gate[0].stride(1) else 1
    permuted = permuted == (dense_axis == 1)
    gating, stride = _with_dense_rows([*gate, *up], dense_axis)
    up_offset = 0 if up else inner * (stride if permuted else 1)
    down, down_stride = _with_dense_rows(down, dense_axis) if down else (down, 0)
    return Matrices(
        Table((), [*gating, *(() if up else gating), *down]), permuted, (stride, stride, down_stride), up_offset
    )
