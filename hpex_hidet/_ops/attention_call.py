"""Brings a caller's attention arguments, of any rank and with broadcasting, to the op's rank 4."""

import math
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops import attention, checks
from hpex_hidet._ops.autocast import autocast_dtype
from hpex_hidet._ops.autograd import Function, gradients_for, tracks_gradient


def _check_types(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    for name, tensor in (("query", q), ("key", k), ("value", v)):
        checks.is_tensor(name, tensor)
        if tensor.dim() < 2:
            raise ValueError(f"{name} must have axes of tokens and of channels, got shape {list(tensor.shape)}")
    if mask is not None:
        checks.is_tensor("attn_mask", mask)


def _autocast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype) if tensor.is_floating_point() and tensor.dtype is not torch.float64 else tensor


def _leading_shape(q: Tensor, k: Tensor, v: Tensor, grouped: bool) -> tuple[list[int], int]:
    """The result's leading axes, of which the last is its heads, and the number of heads of keys."""
    rank = max(q.dim(), k.dim(), v.dim(), 3)
    q_axes, k_axes, v_axes = ([1] * (rank - tensor.dim()) + list(tensor.shape[:-2]) for tensor in (q, k, v))
    leading = list(q_axes)
    for name, tensor, axes in (("key", k, k_axes), ("value", v, v_axes)):
        for axis, size in enumerate(axes):
            is_group = grouped and axis == rank - 3 and q_axes[-1] != 1
            if size == 1 or size == leading[axis] or is_group:
                continue
            if leading[axis] != 1:
                hint = (
                    " (fewer heads than the query's need enable_gqa=True)" if axis == rank - 3 and not grouped else ""
                )
                raise ValueError(f"{name} must broadcast against {leading} + 2 axes, got {list(tensor.shape)}{hint}")
            leading[axis] = size
    return leading, math.lcm(k_axes[-1], v_axes[-1])


def _as_rank_4(tensor: Tensor, outer: list[int], heads: int) -> Tensor:
    if tensor.dim() > 2 and 1 < tensor.shape[-3] < heads:  # torch lets keys and values differ in their heads
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    tail = heads, *tensor.shape[-2:]
    return tensor.expand(*outer, *tail).reshape(math.prod(outer), *tail)


def _broadcast_forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float, grouped: bool
) -> Tensor:
    leading, kv_heads = _leading_shape(q, k, v, grouped)
    *outer, heads = leading
    if mask is not None:
        checks.broadcasts_to("attn_mask", mask.shape, (*leading, q.shape[-2], k.shape[-2]))
        if len(outer) > 1 and mask.dim() > 3:
            mask = _as_rank_4(mask, outer, mask.shape[-3])
    operands = _as_rank_4(q, outer, heads), _as_rank_4(k, outer, kv_heads), _as_rank_4(v, outer, kv_heads)
    out = attention.forward_op(*operands, mask, causal, scale)
    rank = max(q.dim(), k.dim(), v.dim())
    return out.view([*leading, *out.shape[2:]][-rank:])


def forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, grouped: bool
) -> Tensor:
    """With `grouped`, the heads of k and v may be any divisor of q's. Otherwise they only broadcast."""
    _check_types(q, k, v, mask)
    if dtype := autocast_dtype(q):
        # The mask stays as it is: the kernels read any dtype, and float32's lowest value is infinite in float16.
        q, k, v = _autocast(q, dtype), _autocast(k, dtype), _autocast(v, dtype)
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else checks.real_number("scale", scale)
    if q.dim() == k.dim() == v.dim() == 4:
        (batch, heads), kv_axes = q.shape[:2], k.shape[:2]
        if kv_axes == v.shape[:2] and kv_axes[0] == batch and (kv_axes[1] == heads or (grouped and heads > 1)):
            return attention.forward_op(q, k, v, mask, causal, scale)
    return _broadcast_forward(q, k, v, mask, causal, scale, grouped)


def refuse_dropout(dropout_p: float) -> None:
    if not 0 <= checks.real_number("dropout_p", dropout_p) <= 1:
        raise ValueError(f"dropout_p must be between 0 and 1, got {dropout_p}")
    if dropout_p:
        raise NotImplementedError(f"dropout_p must be 0, as hpex_hidet's attention has no dropout yet, got {dropout_p}")


class Attention(Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, grouped: bool
    ) -> Tensor:
        ctx.save_for_backward(q, k, v)
        return forward(q, k, v, mask, causal, scale, grouped)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return gradients_for(ctx, *[attention.backward_op(grad, input) for input in ctx.saved_tensors])


def attend(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None, grouped: bool
) -> Tensor:
    if not tracks_gradient(q, k, v, mask):
        return forward(q, k, v, mask, causal, scale, grouped)
    if torch.compiler.is_compiling():  # Dynamo cannot trace a Function that is given one tensor twice
        k, v = k.view_as(k), v.view_as(v)
    return Attention.apply(q, k, v, mask, causal, scale, grouped)
