"""Describes the experts' matrices to the kernels, by their addresses. A list holds matrices, or one stack of them."""

import functools
import operator
from array import array
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from hpex_hidet._ops.moe.reference import by_expert
from hpex_hidet._runtime.device import Table

Tensors = Sequence[Tensor]


def _addresses(listed: Tensors) -> Iterable[int]:
    if not isinstance(stack := by_expert(listed), Tensor):
        return map(Tensor.data_ptr, listed)
    start, step = stack.data_ptr(), stack.stride(0) * stack.itemsize
    return range(start, start + len(stack) * step, step) if step else [start] * len(stack)


class MatrixTable(Table):
    """Takes a stack apart only for the emulator, which asks for the tensors."""

    def __init__(self, *lists: Tensors, integers: Sequence[int] = ()) -> None:
        self.integers, self._lists = integers, lists
        self.words = array("q", [*integers, *chain.from_iterable(map(_addresses, lists))])

    @functools.cached_property
    def tensors(self) -> Tensors:  # type: ignore[override]
        return [*chain.from_iterable(map(by_expert, self._lists))]


class Matrices(NamedTuple):
    table: Table
    permuted: bool
    strides: tuple[int, ...]
    """Of the gates, the ups and the downs."""
    up_offset: int

    def are_aligned(self, item_bytes: int) -> bool:
        steps = [step * item_bytes for step in (*self.strides, self.up_offset)]
        return functools.reduce(operator.or_, [*self.table.words, *steps]) % 16 == 0


def _with_one_stride(lists: Sequence[Tensors], dense_axis: int) -> tuple[Sequence[Tensors], int]:
    """The lists, or copies in which axis -1 or -2 is dense, and the stride that the other axis then has in all."""
    strides, *others = {strides[-2:] for strides in set(map(Tensor.stride, chain(*lists)))}
    length = lists[0][0].shape[dense_axis]
    if not others and (strides[dense_axis] == 1 or length == 1):
        return lists, strides[-1 if dense_axis == -2 else -2]
    return [[one.transpose(dense_axis, -1).contiguous() for one in listed] for listed in lists], length


def has_dense_columns(matrix: Tensor) -> bool:
    return bool(matrix.stride(-2) == 1 != matrix.stride(-1))


def describe(gate: Tensors, up: Tensors, down: Tensors, permuted: bool, inner: int) -> Matrices:
    """Transposed views count as the other layout. Matrices without the first gate's layout are copied into it."""
    dense_axis = -2 if has_dense_columns(gate[0]) else -1
    permuted = permuted == (dense_axis == -1)
    (gate, up), stride = _with_one_stride([gate, up], dense_axis)
    (down,), down_stride = _with_one_stride([down], dense_axis) if down else ([down], 0)
    up_offset = 0 if up else inner * (stride if permuted else 1)
    return Matrices(MatrixTable(gate, up or gate, down), permuted, (stride, stride, down_stride), up_offset)
