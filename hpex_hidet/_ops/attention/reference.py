"""Leading axes broadcast, and k and v may have any divisor of q's heads."""

import math
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened
from hpex_hidet._ops.attention import dropout
from hpex_hidet._ops.attention.operands import (
    AnyBackward,
    AnyForward,
    Backward,
    ExtendedBackward,
    ExtendedForward,
    Forward,
)


def for_every_head(tensor: Tensor, q: Tensor) -> Tensor:
    if min(q.dim(), tensor.dim()) > 2 and 1 < tensor.shape[-3] < q.shape[-3]:
        tensor = tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3)
    return widened(tensor)


def _scores(q: Tensor, k: Tensor, scale: float, softcap: float | None) -> Tensor:
    scores = widened(q) @ for_every_head(k, q).mT * scale
    return scores if softcap is None else softcap * torch.tanh(scores / softcap)


def _logits(
    q: Tensor,
    k: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    causal: bool,
    scale: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """The sinks are one more column."""
    scores = _scores(q, k, scale, softcap)
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask.to(scores.dtype)
    if spans is not None:
        key = torch.arange(scores.shape[-1], device=scores.device)
        scores = scores.masked_fill((key < spans[..., :1]) | (key >= spans[..., 1:]), -math.inf)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    if sinks is not None:
        column = sinks.to(scores.dtype).view(*[-1, 1, 1][-scores.dim() :])
        scores = torch.cat([scores, column.expand(*scores.shape[:-1], 1)], -1)
    return scores


def _softmax(logits: Tensor) -> Tensor:
    sees_nothing = (logits == -math.inf).all(-1, keepdim=True)
    return logits.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)


def probabilities(
    q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool, scale: float
) -> Tensor:
    return _softmax(_logits(q, k, mask, spans, causal, scale))


def dropped(weights: Tensor, seed: Tensor | None, p: float) -> Tensor:
    if seed is None:
        return weights
    *outer, heads, queries, keys = (1, *weights.shape)
    kept = dropout.mask(seed, math.prod(outer), heads, queries, keys, p).reshape(weights.shape)
    return weights * kept * dropout.boost(p)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    causal: bool,
    scale: float,
    dropout_p: float,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    weights = _softmax(_logits(q, k, mask, spans, causal, scale, softcap, sinks))[..., : k.shape[-2]]
    return (dropped(weights, seed, dropout_p) @ for_every_head(v, q)).to(q.dtype)


def statistics(*arguments: Any) -> Tensor:
    """From the arguments of `_logits`: each row's largest, and the reciprocal of its sum of weights, or 0 for none."""
    scores = torch.nn.functional.pad(_logits(*arguments), (0, 1), value=-math.inf)
    top = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    total = (scores - top).exp().sum(-1, keepdim=True)
    return torch.cat([top, total.reciprocal().where(total != 0, 0)], -1)


def output_of(call: AnyForward) -> Tensor:
    return forward(*call.tensors, call.causal, call.scale, call.dropout_p, call.softcap, call.sinks)


def _for_logits(call: AnyForward | AnyBackward) -> tuple[Any, ...]:
    return call.query, call.key, call.attn_mask, call.spans, call.causal, call.scale, call.softcap, call.sinks


def statistics_of(call: AnyForward) -> Tensor:
    return statistics(*_for_logits(call))


def gradients_of(call: AnyBackward) -> tuple[Tensor, ...]:
    """At rank 4: those of q, k, v and the scores, and for an extended call that of the sinks."""
    (q, k, v, _, _, seed), grad, p = call.tensors, widened(call.grad), call.dropout_p
    with_sinks = _softmax(_logits(*_for_logits(call)))
    weights, dweights = with_sinks[..., : k.shape[2]], dropped(grad @ for_every_head(v, q).mT, seed, p)
    slopes = dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
    if call.softcap is not None:
        slopes = dscores * (1 - (_scores(q, k, call.scale, call.softcap) / call.softcap) ** 2)
    dq, dk, dv = slopes @ for_every_head(k, q), slopes.mT @ widened(q), dropped(weights, seed, p).mT @ grad
    dk, dv = (tensor.unflatten(1, (k.shape[1], q.shape[1] // max(k.shape[1], 1))).sum(2) for tensor in (dk, dv))
    gradients = dq * call.scale, dk * call.scale, dv, dscores if call.keeps_scores else dscores.new_empty(0)
    if call.sinks is not None:
        return *gradients, -(with_sinks[..., -1] * (grad * widened(call.output)).sum(-1)).sum((0, 2))
    return gradients if isinstance(call, Backward) else (*gradients, dscores.new_empty(0))


def forward_with_statistics(*arguments: Any) -> tuple[Tensor, Tensor]:
    return output_of(call := Forward(*arguments)), statistics_of(call)


def backward(*arguments: Any) -> tuple[Tensor, ...]:
    return gradients_of(Backward(*arguments))


def extended(*arguments: Any) -> Tensor:
    return output_of(ExtendedForward(*arguments))


def extended_with_statistics(*arguments: Any) -> tuple[Tensor, Tensor]:
    return output_of(call := ExtendedForward(*arguments)), statistics_of(call)


def extended_backward(*arguments: Any) -> tuple[Tensor, ...]:
    return gradients_of(ExtendedBackward(*arguments))
