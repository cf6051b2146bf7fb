import math
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened
from hpex_hidet._ops.softmax import reference as softmax


def hidden_columns(like: Tensor, starts: Tensor | None, ends: Tensor | None, causal: bool) -> Tensor:
    """True outside each row's span. It broadcasts to the tensor."""
    columns = torch.arange(like.shape[-1], device=like.device)
    hidden = columns > torch.arange(like.shape[-2], device=like.device)[:, None] if causal else columns < 0
    hidden = hidden if starts is None else hidden | (columns < starts)
    return hidden if ends is None else hidden | (columns >= ends)


def forward_with_statistics(
    input: Tensor,
    mask: Tensor | None,
    starts: Tensor | None,
    ends: Tensor | None,
    scale: float,
    causal: bool,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """Each row's statistics are the reciprocal of its sum of weights, and the maximum that they are relative to."""
    hidden, logits = hidden_columns(input, starts, ends, causal), widened(input) * scale
    logits = (logits if mask is None else logits + mask).masked_fill(hidden, -math.inf)
    lowest = logits.new_full((*logits.shape[:-1], 1), torch.finfo(logits.dtype).min)
    top = torch.cat([logits, lowest], -1).amax(-1, keepdim=True)
    weights = (logits - top).exp()
    total = weights.sum(-1, keepdim=True)
    share = torch.where(total == 0, 0, total.reciprocal())
    return (weights * share).masked_fill(hidden, 0).to(dtype), torch.cat([share, top], -1)


def forward(*arguments: Any) -> Tensor:
    return forward_with_statistics(*arguments)[0]


def backward(
    grad: Tensor,
    output: Tensor,
    starts: Tensor | None,
    ends: Tensor | None,
    scale: float,
    causal: bool,
    dtype: torch.dtype,
) -> Tensor:
    hidden = hidden_columns(output, starts, ends, causal)
    grad, y = widened(grad).masked_fill(hidden, 0), output.masked_fill(hidden, 0)
    return (softmax.backward(grad, y, grad.dtype) * scale).masked_fill(hidden, 0).to(dtype)
