import math

import torch
from torch import Tensor

from _hpex_kernels.delayed_scaling.schedule import (
    AS_GIVEN,
    AT_ONCE,
    AT_THE_INTERVAL,
    DUE,
    FROM_LARGEST,
    LARGEST_EXPONENT,
    NOT_DUE,
    STEPS,
)


def next_scale(amax: Tensor, scale: Tensor, limit: Tensor | float, margin: int) -> Tensor:
    exponent = (limit / amax.double()).log2().floor() - margin
    new = exponent.clamp(-LARGEST_EXPONENT, LARGEST_EXPONENT).exp2()
    return torch.where((amax > 0) & amax.isfinite(), new.to(scale.dtype), scale)


def _places(newest: Tensor, length: int) -> Tensor:
    return newest.long() % 2**32 % length


def update_(
    scales: Tensor,
    progress: Tensor,
    history: Tensor,
    newest: Tensor,
    forward_slots: int,
    forward_limit: float,
    backward_limit: float,
    margin: int,
    interval: int,
    source: int,
) -> Tensor:
    if source == FROM_LARGEST:
        chosen = torch.where(history.signbit(), math.nan, history).amax(1)
    else:
        chosen = history.gather(1, _places(newest, history.shape[1])[:, None])[:, 0]
    if source == AS_GIVEN:
        new = torch.where((chosen >= 2.0**-LARGEST_EXPONENT) & (chosen <= 2.0**LARGEST_EXPONENT), chosen, scales[0])
    else:
        is_forward = torch.arange(len(history), device=history.device) < forward_slots
        new = next_scale(chosen, scales[0], torch.where(is_forward, forward_limit, backward_limit), margin)
    updates = (progress[DUE] == AT_ONCE) | (progress[DUE] == AT_THE_INTERVAL) & (progress[STEPS] % interval == 0)
    scales[0] = torch.where(updates, new, scales[0])
    scales[1] = 1 / scales[0]
    progress[STEPS] += 1
    progress[DUE] = torch.where(updates, NOT_DUE, progress[DUE])
    return scales.clone()


def record_(
    history: Tensor, newest: Tensor, progress: Tensor, amaxes: Tensor, first: int, count: int, due: int
) -> None:
    slots, length = slice(first, first + count), history.shape[1]
    places = (_places(newest[slots], length) + 1) % length
    history[slots].scatter_(1, places[:, None], amaxes.repeat(count // len(amaxes))[:, None])
    newest[slots] = places
    progress[DUE].clamp_(min=due)
