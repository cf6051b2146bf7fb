"""Softmax, plain and masked."""

import numbers

import torch
from torch import Tensor

from hpex_hidet._ops import masked_softmax as _masked_softmax
from hpex_hidet._ops import softmax as _softmax
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import reduction_dtype
from hpex_hidet._ops.masked_softmax import call as masked_softmax_call

__all__ = ["masked_softmax", "softmax"]


def softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: torch.dtype | None = None) -> Tensor:
    """Softmax along `dim`, after casting the input to `dtype` if one is given.

    The kernel runs along the last axis, so any other costs two transposing copies.
    """
    checks.is_tensor("input", input)
    if dim is None:  # torch's deprecated guess, with its warning
        dim = torch.nn.functional._get_softmax_dim("softmax", input.dim(), _stacklevel)  # type: ignore[attr-defined]
    if not isinstance(dim, (int, numbers.Integral)):
        raise TypeError(f"dim must be an integer, got {type(dim).__name__}")
    dim, rank = int(dim), max(input.dim(), 1)
    if not -rank <= dim < rank:
        raise IndexError(f"dim must be from {-rank} to {rank - 1}, got {dim}")
    if dtype is None:
        dtype = reduction_dtype(input)
    elif dtype not in checks.FLOATS:
        raise TypeError(f"dtype must be {' or '.join(map(str, checks.FLOATS))}, got {dtype}")
    elif dtype is not torch.float32 or input.dtype not in checks.DTYPE_NAMES:  # the kernel widens by itself
        input = input.to(dtype)
    if dim % rank == rank - 1:
        return _softmax.forward_op(input, dtype, False)
    return _softmax.forward_op(input.transpose(dim, -1), dtype, False).transpose(dim, -1).contiguous()


def masked_softmax(
    input: Tensor,
    *,
    scale: float = 1.0,
    mask: Tensor | None = None,
    is_causal: bool = False,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """`softmax(input * scale + mask)` over the visible columns of the last axis, with a result in `dtype`.

    Column j of a row is visible if `starts <= j < ends`, for integer tensors that broadcast to `input.shape[:-1]`.
    With `is_causal`, row i of each matrix also sees only columns 0 to i. Hidden columns give 0 whatever they hold, and
    so does a row that has no logit above -inf.
    """
    masked_softmax_call.check_input("input", input, is_matrix=bool(is_causal))
    if mask is not None:
        checks.is_tensor("mask", mask)
    starts = masked_softmax_call.row_bounds("starts", starts, input)
    ends = masked_softmax_call.row_bounds("ends", ends, input)
    input, dtype = masked_softmax_call.with_result_dtype("dtype", input, dtype)
    scale = checks.real_number("scale", scale)
    return _masked_softmax.forward_op(input, mask, starts, ends, scale, bool(is_causal), dtype)
