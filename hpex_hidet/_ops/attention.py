"""Scaled dot-product attention on tensors of rank 4, `[batch, heads, tokens, channels]`.

The heads of the keys and values must divide those of the queries: query head h uses head h // group.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from _hpex_kernels.attention.problem import MAX_HEAD, Problem
from _hpex_kernels.attention.schedule import DECODE, FORWARD
from hpex_hidet._ops import checks, layout
from hpex_hidet._ops.checks import DTYPE_NAMES
from hpex_hidet._ops.op import define
from hpex_hidet._reference import attention as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

_MASK_NAMES: dict[torch.dtype, Any] = {torch.bool: "bool", **DTYPE_NAMES}
_DECODE_ROWS = 16  # with more rows to a head of keys, and more than one query, the forward kernel's tiles fill up


def _check(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    checks.has_dtype("query", q)
    batch, heads, queries, head = q.shape
    kv_heads, keys = k.shape[1:3]
    for name, tensor, channels in (("key", k, head), ("value", v, v.shape[3])):
        checks.has_dtype(name, tensor, (q.dtype,))
        checks.has_shape(name, tensor, (batch, kv_heads, keys, channels))
        checks.is_beside(name, tensor, q)
        if channels > MAX_HEAD:
            raise ValueError(f"{name} may have at most {MAX_HEAD} channels a head, got {channels}")
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise RuntimeError(f"query must have a multiple of key's {kv_heads} heads, got {heads}")
    if mask is not None:
        checks.has_dtype("attn_mask", mask, (torch.bool, *checks.FLOATS))
        checks.is_beside("attn_mask", mask, q)
        checks.broadcasts_to("attn_mask", mask.shape, (batch, heads, queries, keys))


def _allocate(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    _check(q, k, v, mask)
    (batch, heads, queries, _), value_head = q.shape, v.shape[3]
    if q.stride(1) < q.stride(2):  # models transpose q in and the result back out, which is then free
        strides = queries * heads * value_head, value_head, heads * value_head, 1
        return q.new_empty_strided((batch, heads, queries, value_head), strides)
    return q.new_empty((batch, heads, queries, value_head))


def _readable_mask(mask: Tensor | None, keys: int) -> tuple[Tensor | None, list[int]]:
    """The mask with a dense axis of keys, and its other three strides, which are 0 where it broadcasts."""
    if mask is None:
        return None, [0, 0, 0]
    if keys > 1 and (mask.dim() == 0 or mask.shape[-1] == 1 or mask.stride(-1) != 1):
        unexpanded = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        mask = unexpanded.expand(*unexpanded.shape[:-1], keys).contiguous()
    strides = [stride if size > 1 else 0 for size, stride in zip(mask.shape[:-1], mask.stride(), strict=False)]
    return mask, [0] * (3 - len(strides)) + strides


def _run(
    device: Device, out: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> None:
    (batch, heads, queries, head), (_, kv_heads, keys, value_head) = q.shape, v.shape
    if not (out.numel() and keys):
        out.zero_()
        return
    if head == 0:  # every score is 0
        q, k, head, scale = q.new_zeros((batch, heads, queries, 1)), k.new_zeros((batch, kv_heads, keys, 1)), 1, 1.0
    checks.fits_kernels("query", q)
    checks.fits_kernels("key", k)
    q, k, v = layout.with_dense_rows(q), layout.with_dense_rows(k), layout.with_dense_rows(v)
    if keys == 1 or (causal and queries == 1):  # a lone token's stride is arbitrary, but tiles step by it
        q, k, v = (tensor.squeeze(2).unsqueeze(2) if tensor.shape[2] == 1 else tensor for tensor in (q, k, v))
    mask, mask_strides = _readable_mask(mask, keys)
    group = heads // kv_heads
    strides = *q.stride()[:3], *k.stride()[:3], *v.stride()[:3], *mask_strides, *out.stride()[:3]
    scalars = batch, kv_heads, group, queries, keys, *strides, scale
    mask_name = None if mask is None else _MASK_NAMES[mask.dtype]
    shared = DTYPE_NAMES[q.dtype], head, value_head, mask_name, causal, layout.aligned(device, q, k, v, out)

    rows = group * queries
    if causal or (queries > 1 and rows > _DECODE_ROWS):
        plan(FORWARD, Problem(*shared), device).launch((q, k, v, mask, out), scalars)
        return
    problem = Problem(*shared, rows=min(rows, _DECODE_ROWS) if device.target.is_cpu else 0)
    chosen = plan(DECODE, problem, device)
    splits = chosen.schedule.splits(batch * kv_heads, rows, keys, device.processors())
    partials_shape = batch * heads * queries, splits, problem.partial_floats
    partials = q.new_empty(partials_shape, dtype=torch.float32) if splits > 1 else None
    chosen.launch((q, k, v, mask, out, partials), (*scalars, splits))


forward_op = define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, bool causal, float scale) -> Tensor",
    _allocate,
    _run,
    reference.forward,
)


def _refuse_backward(*arguments: Any) -> NoReturn:
    raise NotImplementedError(
        "hpex_hidet's attention has no backward pass yet; train with torch's scaled_dot_product_attention"
    )


# An op, so that torch.compile can trace a forward pass whose inputs need gradients. It raises only when it runs.
backward_op = define(
    "attention_backward(Tensor grad, Tensor input) -> Tensor",
    lambda grad, input: torch.empty_like(input),
    _refuse_backward,
    _refuse_backward,
)
