"""What follows a backward pass, with PyTorch's fastest tools and with ours: clip, step AdamW, drop the gradients."""

import itertools
import math
from collections.abc import Callable

import torch
from torch import nn

from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdamW

_MAX_NORM, _BETAS, _EPS, _DECAY = 1.0, (0.9, 0.999), 1e-6, 0.01


def pytorch_update(model: nn.Module, rate: float) -> Callable[[], None]:
    weights, steps = list(model.parameters()), itertools.count(1)
    optimizer = torch.optim.AdamW(weights, rate, _BETAS, _EPS, _DECAY, fused=True)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(weights, _MAX_NORM, foreach=True)
        # Gaudi adds eps before the bias correction, and torch after it.
        optimizer.param_groups[0]["eps"] = _EPS / math.sqrt(1 - _BETAS[1] ** next(steps))
        optimizer.step()
        optimizer.zero_grad()

    return update


def fused_update(model: nn.Module, rate: float) -> Callable[[], None]:
    weights = list(model.parameters())
    clipper, optimizer = FusedClipNorm(weights, _MAX_NORM), FusedAdamW(weights, rate, _BETAS, _EPS, _DECAY)

    def update() -> None:
        clipper.clip_norm(weights)
        optimizer.step()
        optimizer.zero_grad()

    return update
