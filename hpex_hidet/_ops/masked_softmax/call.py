"""Turns the arguments of the public masked softmaxes into those of the op."""

import math
import numbers

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import reduction_dtype
from hpex_hidet._ops.masked_softmax import INTEGERS, forward_op


def check_input(name: str, input: Tensor, is_matrix: bool = False) -> None:
    checks.is_tensor(name, input)
    checks.has_rows(name, input)
    if is_matrix and input.dim() < 2:
        raise ValueError(f"{name} must have at least two axes, got {list(input.shape)}")


def check_bounds(name: str, bounds: Tensor, input: Tensor) -> None:
    checks.is_tensor(name, bounds)
    checks.has_dtype(name, bounds, INTEGERS)
    checks.is_beside(name, bounds, input)


def row_bounds(name: str, bounds: Tensor | None, input: Tensor) -> Tensor | None:
    """From a tensor that broadcasts to the rows."""
    if bounds is None:
        return None
    check_bounds(name, bounds, input)
    checks.broadcasts_to(name, bounds.shape, input.shape[:-1])
    return bounds.unsqueeze(-1)


def with_result_dtype(name: str, input: Tensor, dtype: torch.dtype | None) -> tuple[Tensor, torch.dtype]:
    """The kernels convert as they store, but not to float64."""
    if dtype is None:
        return input, reduction_dtype(input)
    if dtype not in checks.FLOATS:
        raise TypeError(f"{name} must be {' or '.join(map(str, checks.FLOATS))}, got {dtype}")
    return input.double() if dtype is torch.float64 else input, dtype


def ragged(name: str, input: Tensor, dim: int, half_to_float: bool, valid_count: Tensor) -> tuple[Tensor, Tensor]:
    """The result, and the `ends` that go with it once `dim` is its last axis."""
    check_input(name, input)
    check_bounds("valid_count", valid_count, input)
    if not isinstance(dim, (int, numbers.Integral)):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    dim, rank = int(dim), input.dim()
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
    is_last = dim % rank == rank - 1
    x = input if is_last else input.movedim(dim, -1)
    rows = x.shape[:-1]
    if valid_count.shape == (math.prod(rows),):
        valid_count = valid_count.reshape(rows)
    elif valid_count.dim() != len(rows):  # with fewer axes, counts meant for the batch could land on another axis
        raise ValueError(
            f"valid_count must have a count for each row, as {list(rows)} or flat, got {list(valid_count.shape)}"
        )
    checks.broadcasts_to("valid_count", valid_count.shape, rows)
    dtype = torch.promote_types(x.dtype, torch.float32) if half_to_float else reduction_dtype(x)
    y = forward_op(x, None, None, ends := valid_count.unsqueeze(-1), 1.0, False, dtype)
    return y if is_last else y.movedim(-1, dim).contiguous(), ends
