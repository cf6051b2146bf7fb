import math

import torch
from torch import Tensor

from hpex_hidet._reference import widened


def forward(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float) -> Tensor:
    """Leading axes broadcast, and k and v may have any divisor of q's heads."""
    if min(q.dim(), k.dim()) > 2 and 1 < k.shape[-3] < q.shape[-3]:
        k, v = (tensor.repeat_interleave(q.shape[-3] // tensor.shape[-3], -3) for tensor in (k, v))
    scores = widened(q) @ widened(k).mT * scale
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype is torch.bool else scores + mask.to(scores.dtype)
    if causal:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(1)
        scores = scores.masked_fill(future, -math.inf)
    sees_nothing = (scores == -math.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(sees_nothing, 0).softmax(-1).masked_fill(sees_nothing, 0)
    return (weights @ widened(v)).to(q.dtype)
