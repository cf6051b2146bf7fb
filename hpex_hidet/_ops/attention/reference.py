"""Leading axes broadcast, and k and v may have any divisor of q's heads."""

import math
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened
from hpex_hidet._ops.attention import dropout


def for_every_head(tensor: Tensor, q: Tensor) -> Tensor:
    if min(q.dim(), tensor.dim()) > 2 and 1 < tensor.shape[-3] < q.shape[-3]:
        tensor = tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3)
    return widened(tensor)


def _logits(q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool, scale: float) -> Tensor:
    scores = widened(q) @ for_every_head(k, q).mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask.to(scores.dtype)
    if spans is not None:
        key = torch.arange(scores.shape[-1], device=scores.device)
        scores = scores.masked_fill((key < spans[..., :1]) | (key >= spans[..., 1:]), -math.inf)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    return scores


def probabilities(
    q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool, scale: float
) -> Tensor:
    scores = _logits(q, k, mask, spans, causal, scale)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)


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
) -> Tensor:
    weights = dropped(probabilities(q, k, mask, spans, causal, scale), seed, dropout_p)
    return (weights @ for_every_head(v, q)).to(q.dtype)


def statistics(q: Tensor, k: Tensor, mask: Tensor | None, spans: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Each row's largest logit, and the reciprocal of its sum of weights, or 0 if it saw nothing."""
    scores = torch.nn.functional.pad(_logits(q, k, mask, spans, causal, scale), (0, 1), value=-math.inf)
    top = scores.amax(-1, keepdim=True).clamp(min=torch.finfo(scores.dtype).min)
    total = (scores - top).exp().sum(-1, keepdim=True)
    return torch.cat([top, total.reciprocal().where(total != 0, 0)], -1)


def forward_with_statistics(*arguments: Any) -> tuple[Tensor, Tensor]:
    q, k, _, mask, spans, _, causal, scale, _ = arguments
    return forward(*arguments), statistics(q, k, mask, spans, causal, scale)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    spans: Tensor | None,
    seed: Tensor | None,
    out: Tensor,
    statistics: Tensor,
    grad: Tensor,
    causal: bool,
    scale: float,
    dropout_p: float,
    keeps_scores: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """At rank 4: the gradients of q, k, v and the scores."""
    weights, grad = probabilities(q, k, mask, spans, causal, scale), widened(grad)
    dweights = dropped(grad @ for_every_head(v, q).mT, seed, dropout_p)
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdim=True))
    dq, dk, dv = dscores @ for_every_head(k, q), dscores.mT @ widened(q), dropped(weights, seed, dropout_p).mT @ grad
    dk, dv = (tensor.unflatten(1, (k.shape[1], q.shape[1] // max(k.shape[1], 1))).sum(2) for tensor in (dk, dv))
    return dq * scale, dk * scale, dv, dscores if keeps_scores else dscores.new_empty(0)
