import math
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.cross_entropy.schedule import EXPONENTIALS, MASS, TOP
from hpex_hidet._ops._core.reference import widened
from hpex_hidet._ops.cross_entropy.arguments import Backward, Forward, InPlace, OverRows, wide


def _logits(call: OverRows) -> Tensor:
    scaled = widened(call.input) * call.scale
    return scaled if call.softcap is None else call.softcap * torch.tanh(scaled / call.softcap)


def _weights(call: OverRows, logits: Tensor) -> Tensor:
    return logits.new_ones(logits.shape[-1]) if call.weight is None else call.weight


def _is_ignored(call: OverRows) -> Tensor:
    if call.target.is_floating_point():
        return call.target.new_full(call.target.shape[:-1], not call.target.shape[-1], dtype=torch.bool)
    return call.target == call.ignore_index


def _masses(call: OverRows, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What the target gives to each class, which classes count in the loss, and each row's share of a mean."""
    classes, weights, smoothing = logits.shape[-1], _weights(call, logits), call.label_smoothing
    if call.target.is_floating_point():
        given, counts, shares = call.target.to(logits.dtype), logits.new_ones(()) > 0, logits.new_ones(())
    else:
        hits = call.target[..., None] == torch.arange(classes, device=logits.device)
        given, counts = torch.where(hits.any(-1, keepdim=True), hits.to(logits.dtype), math.nan), hits | (smoothing > 0)
        shares = torch.where(hits.any(-1), torch.where(hits, weights, 0).sum(-1), math.nan)
    return (given * (1 - smoothing) + smoothing / max(classes, 1)) * weights, counts, shares


def statistics_of(call: OverRows) -> Tensor:
    logits = _logits(call)
    masses, counts, shares = _masses(call, logits)
    top = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(-1)
    losses = torch.where(counts, masses * -logits.log_softmax(-1), 0).sum(-1).masked_fill(shares.isnan(), math.nan)
    planes = losses, shares.expand_as(top), top, (logits - top[..., None]).exp().sum(-1), masses.sum(-1)
    return torch.stack(planes).masked_fill(_is_ignored(call), 0)


def _results(call: Forward | InPlace, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    losses, shares, *_ = statistics = statistics_of(call)
    loss = {"none": losses, "sum": losses.sum(), "mean": losses.sum() / shares.sum()}[call.reduction]
    return loss.to(dtype), statistics, shares.sum()


def _gradient(call: Backward | InPlace, statistics: Tensor, grad: Tensor) -> Tensor:
    logits, statistics = _logits(call), statistics[..., None]
    softmax = (logits - statistics[TOP]).exp() / statistics[EXPONENTIALS]
    slopes = call.scale * (1 if call.softcap is None else 1 - (logits / call.softcap) ** 2)
    gradient = (softmax * statistics[MASS] - _masses(call, logits)[0]) * slopes * grad[..., None]
    return gradient.masked_fill(_is_ignored(call)[..., None], 0).to(call.input.dtype)


def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Forward(*arguments)
    return _results(call, call.dtype)


def backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Backward(*arguments)
    grad = call.grad / call.divisor if call.reduction == "mean" else call.grad
    dtarget = call.target.new_empty(0)
    if call.wants_dtarget:
        logits, statistics = _logits(call), call.statistics[..., None]
        surprisals = statistics[TOP] - logits + statistics[EXPONENTIALS].log()
        dtarget = surprisals * _weights(call, logits) * (1 - call.label_smoothing) * grad[..., None]
    return _gradient(call, call.statistics, grad), dtarget.to(call.target.dtype)


def in_place(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = InPlace(*arguments)
    results = _results(call, wide(call.input.dtype))
    call.input.copy_(_gradient(call, results[1], call.grad))
    return results


def rescale(out: Tensor, sums: Tensor | None, grad: Tensor, divisor: Tensor) -> None:
    out.copy_((out if sums is None else sums) * (grad / divisor))
