"""How every backward pass begins."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops.fp8_cast import Copy, cast
from hpex_hidet.experimental.transformer_engine._context import dtypes_of, rounds_gradients_stochastically
from hpex_hidet.experimental.transformer_engine._scaler import Step


class Gradient(NamedTuple):
    """An output's, in FP8."""

    copy: Tensor
    inverse: Tensor
    """Of its scale, or NaN if it was not finite."""
    amax: Tensor


def cast_gradient(grad: Tensor, step: Step, slot: int) -> Gradient:
    if torch.is_grad_enabled():
        raise RuntimeError("hpex_hidet has no second derivatives: create_graph=True needs FP8 to be off")
    format, (scale, inverse) = step.recipe.fp8_format, step.scales[:, slot]
    casts = cast(grad, Copy(dtypes_of(format)[1], scale, rounds_gradients_stochastically(format)), amax=True)
    # The cast saturates, which would hide an overflow from a loss scaler. Zero times an infinite amax is NaN.
    return Gradient(casts.first, inverse.add(casts.amax, alpha=0), casts.amax)
