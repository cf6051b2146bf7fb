"""Whose matrix products a linear layer's loss uses."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops import linear
from hpex_hidet._ops.cross_entropy.arguments import Head


class Products(NamedTuple):
    product: Callable[[Tensor, Tensor, Tensor | None, torch.dtype], Tensor]
    """`a @ b + bias`, in a dtype. It is the operands' if there is a bias."""
    add_product: Callable[[Tensor, Tensor, Tensor], None]
    """`out += a @ b`."""


# Only on CUDA can torch give float32 from 16 bits. Elsewhere each chunk's product is rounded, and then summed wide.


def _torchs_product(a: Tensor, b: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype is not a.dtype and a.is_cuda:
        return torch.mm(a, b, out_dtype=dtype)
    out = a.new_empty((len(a), b.shape[1]))  # which keeps autocast out
    return (torch.mm(a, b, out=out) if bias is None else torch.addmm(bias, a, b, out=out)).to(dtype)


def _add_torchs_product(out: Tensor, a: Tensor, b: Tensor) -> None:
    if out.dtype is a.dtype:
        out.addmm_(a, b)
    elif a.is_cuda:
        torch.addmm(out, a, b, out_dtype=out.dtype, out=out)
    else:
        out += _torchs_product(a, b, None, a.dtype)


def products_for(head: Head) -> Products:
    could_overflow = head.dtype is torch.float16 and not head.input.is_cuda  # a chunk's sum, once it is rounded
    if head.fastest and not (could_overflow or linear.beats_torch(head.input.device, head.dtype)):
        return Products(_torchs_product, _add_torchs_product)
    return Products(linear.product, linear.add_product)
