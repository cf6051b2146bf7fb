"""Attention's ops on torch's fused attention, which unlike the reference does not store the scores."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from hpex_hidet._ops._core import fallback
from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops.attention import isolation, reference
from hpex_hidet._ops.attention import spans as span_rules
from hpex_hidet._ops.attention.operands import AnyBackward, AnyForward, Backward, Extended, Forward, Operands
from hpex_hidet._ops.attention.statistics import as_kept_on
from hpex_hidet._runtime.plans import device_for

_MOST_SCORES = 1 << 24  # that are held at once to find the statistics


def takes(call: Operands) -> bool:
    """Torch's dropout would draw another mask than the other pass's, and it takes no wider bias, cap or sinks."""
    q, k, v, mask, _, seed = call.tensors
    is_plain = seed is None and not isinstance(call, Extended) and (mask is None or mask.dtype in (torch.bool, q.dtype))
    return is_plain and q.dtype is not torch.float64 and all(tensor.shape.numel() for tensor in (q, k, v))


def _as_one_mask(q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool) -> Tensor:
    if causal:
        spans = span_rules.causal(q)
    if spans is None:
        assert mask is not None
        return mask.expand(*[1] * (4 - mask.dim()), *mask.shape)
    visible = span_rules.as_mask(spans, k.shape[2])
    visible = visible.expand(*[1] * (4 - visible.dim()), *visible.shape)
    if mask is None:
        return visible
    return mask & visible if mask.dtype is torch.bool else mask.where(visible, -torch.inf)


def _fused(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool, scale: float
) -> Tensor:
    """It has a gradient of its own."""
    if (group := q.shape[1] // k.shape[1]) > 1:  # with `enable_gqa`, an older GPU would store the scores
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    with torch._C._DisableAutocast():  # the caller has chosen the dtypes
        if mask is None and spans is None:
            return scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale)
        mask = _as_one_mask(q, k, mask, spans, causal)
        # Not every backend gives zeros for a row that sees nothing, so such a row sees everything and is then cleared.
        is_boolean = mask.dtype is torch.bool
        is_blind = ~mask.any(-1, keepdim=True) if is_boolean else mask.isneginf().all(-1, keepdim=True)
        mask = mask.masked_fill(is_blind, is_boolean).expand(-1, -1, -1, k.shape[2]).contiguous()
        return scaled_dot_product_attention(q, k, v, mask, scale=scale).masked_fill(is_blind, 0)


def _attender(call: AnyForward | AnyBackward) -> Callable[..., Tensor]:
    return partial(_fused, mask=call.attn_mask, spans=call.spans, causal=call.causal, scale=call.scale)


def forward(call: AnyForward) -> Tensor:
    return isolation.forward(_forward, call)


def _forward(call: AnyForward) -> Tensor:
    return _attender(call)(call.query, call.key, call.value) if takes(call) else reference.output_of(call)


def _statistics(q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool, scale: float) -> Tensor:
    """The reference's, for a few queries at a time."""
    spans, step = span_rules.causal(q) if causal else spans, max(_MOST_SCORES // (q.shape[:2].numel() * k.shape[2]), 1)

    def part(tensor: Tensor | None, first: int) -> Any:
        is_by_query = tensor is not None and tensor.dim() > 1 and tensor.shape[-2] > 1
        return tensor[..., first : first + step, :] if tensor is not None and is_by_query else tensor

    parts = ((part(q, first), k, part(mask, first), part(spans, first)) for first in range(0, q.shape[2], step))
    return torch.cat([reference.statistics(*tensors, False, scale) for tensors in parts], 2)


def forward_with_statistics(call: AnyForward) -> tuple[Tensor, Tensor]:
    q, k, _, mask, spans, _ = call.tensors
    natural = _statistics(q, k, mask, spans, call.causal, call.scale) if takes(call) else reference.statistics_of(call)
    return forward(call), as_kept_on(device_for(q.device), natural, mask)


def backward(call: AnyBackward) -> Sequence[Tensor]:
    return isolation.backward(_backward, call)


def _backward(call: AnyBackward) -> tuple[Tensor, ...]:
    if call.keeps_scores or not takes(call):
        return reference.gradients_of(call)
    gradients = fallback.gradients_of(_attender(call), (call.query, call.key, call.value), call.grad)
    return *gradients, call.query.new_empty(0)


def rival(named: Named) -> Callable[[], object] | None:
    """Torch keeps its own statistics, so it neither finds ours nor runs the forward pass again."""
    if "value" not in named or "sinks" in named:
        return None
    if not takes(call := Backward(**named) if "grad" in named else Forward(**named)):
        return None
    leaves = [tensor.detach().requires_grad_("grad" in named) for tensor in (call.query, call.key, call.value)]
    attend = partial(_attender(call), *leaves)
    return (
        partial(torch.autograd.grad, attend(), leaves, named["grad"], retain_graph=True) if "grad" in named else attend
    )
