"""How every backward pass begins."""

import torch
from torch import Tensor

from hpex_hidet._ops.fp8_cast import Fitted, fitted_cast
from hpex_hidet.experimental.transformer_engine._context import dtypes_of, rounds_gradients_stochastically
from hpex_hidet.experimental.transformer_engine._scaler import Step


def cast_gradient(grad: Tensor, step: Step, slot: int) -> tuple[Fitted, Tensor]:
    """An output's gradient in FP8, and its amax."""
    if torch.is_grad_enabled():
        raise RuntimeError("hpex_hidet has no second derivatives: create_graph=True needs FP8 to be off")
    format = step.recipe.fp8_format
    stochastic = rounds_gradients_stochastically(format)
    (copy,), amax = fitted_cast(grad, dtypes_of(format)[1], step.scales[slot], step.margin, stochastic=stochastic)
    return copy, amax
