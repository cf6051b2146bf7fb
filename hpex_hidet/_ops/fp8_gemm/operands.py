"""Describes a batch of products to the kernels, copying only what they cannot read in place."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops._core import layout
from hpex_hidet._runtime.device import Device

_CHUNK = 16  # the bytes of one of CUDA's asynchronous copies
_USES_OF_A_COPY = 2048  # the products that each copied element takes part in. It has not been measured


def _without_repeats(tensor: Tensor) -> Tensor:
    """Undoes an `expand` of the batch axes, so that a copy is no larger than the data."""
    for axis in range(tensor.dim() - 2):
        if not tensor.stride(axis):
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def _with_readable_rows(device: Device, matrices: Tensor) -> Tensor:
    """The tensor itself, if it will do. On CUDA a padded copy takes far less time than loading single bytes would."""
    width = matrices.shape[-1]
    if not width or ((matrices.stride(-1) == 1 or width == 1) and layout.aligned(device, matrices)):
        return matrices
    source, unit = _without_repeats(matrices), _CHUNK // matrices.itemsize
    source = source.view(torch.uint8) if source.itemsize == 1 else source
    padded = source.new_zeros((*source.shape[:-1], ceil_div(width, unit) * unit))
    padded[..., :width] = source
    return padded.view(matrices.dtype)


def repays_transposing(device: Device, out: Tensor) -> bool:
    """FP8 `wgmma` takes only operands that are dense along the depth, so a large product copies any other first."""
    return device.target.is_hopper and min(out.shape[-2:]) >= _USES_OF_A_COPY and layout.aligned(device, out)


def readable(device: Device, operand: Tensor, depth_axis: int, transposes: bool) -> tuple[Tensor, bool]:
    """The operand or a padded copy, and whether its dense axis is the depth, as it will be if this `transposes`."""
    if device.target.is_hopper and not operand.numel():  # a dense depth would get a tensor map, which cannot be empty
        return operand, False
    other_axis = -3 - depth_axis
    along_depth = transposes or operand.stride(other_axis) != 1 or operand.shape[other_axis] == 1
    if (depth_axis if along_depth else other_axis) == -1:
        return _with_readable_rows(device, operand), along_depth
    found = _with_readable_rows(device, transposed := operand.mT)
    return operand if found is transposed else found.mT, along_depth


def readable_term(term: Tensor | None) -> Tensor | None:
    """With a column stride of 0 or 1."""
    return term if term is None or not term.dim() or term.stride(-1) == 0 else layout.with_dense_rows(term)


def _strides(tensor: Tensor | None, rank: int) -> tuple[int, ...]:
    """As if broadcast to so many axes. An empty tensor's own could be anything, and so misalign a copy of no bytes."""
    pairs = () if tensor is None or not tensor.numel() else zip(tensor.shape, tensor.stride(), strict=True)
    own = [stride if size > 1 else 0 for size, stride in pairs]
    return (0,) * (rank - len(own)) + tuple(own)


class Batch(NamedTuple):
    rows: int
    sizes: Sequence[int]
    """Of three batch axes, the innermost first."""
    layouts: Sequence[tuple[int, ...]]
    """For each tensor, the strides of its rows and columns and then of those axes."""


def fold(tensors: Sequence[Tensor | None], shape: Sequence[int]) -> Batch | None:
    """Takes A, B, the terms of the epilogue and the output's shape. None if more than three batch axes remain."""
    strides = [_strides(tensor, len(shape)) for tensor in tensors]
    folded = layout.fold_axes(tuple(shape[:-2]), *(each[:-2] for each in strides))
    if folded is None:
        return None
    layouts = [(*own[-2:], *batch) for own, batch in zip(strides, folded[1:], strict=True)]
    return _with_taller_matrices(Batch(shape[-2], folded[0], layouts))


def _with_taller_matrices(batch: Batch) -> Batch:
    """Products that share B are one product if their rows follow each other evenly, and B is then read once."""
    (inner, *outer), rows, (a, b, *terms) = batch.sizes, batch.rows, batch.layouts
    if inner == 1 or b[2] or (rows > 1 and any(each[2] != rows * each[0] for each in (a, *terms))):
        return batch
    a, *terms = [(each[0] if rows > 1 else each[2], each[1], *each[3:], 0) for each in (a, *terms)]
    return Batch(rows * inner, (*outer, 1), [a, (*b[:2], *b[3:], 0), *terms])
