import torch
from torch import Tensor

from hpex_hidet._ops.fp8_cast.reference import rounded_to
from hpex_hidet._ops.masked_softmax import reference as masked_softmax


def forward(
    input: Tensor,
    mask: Tensor | None,
    scale: Tensor | None,
    second_scale: Tensor | None,
    output_scale: Tensor | None,
    factor: float,
    output_factor: float,
    dtype: torch.dtype,
) -> Tensor:
    def scaled(values: Tensor, *scales: Tensor | None) -> Tensor:
        for one in scales:
            values = values if one is None else values * one.reshape(())
        return values

    x = input if input.dtype is torch.float64 else input.float()
    logits = x * scaled(x.new_full((), factor), scale, second_scale)
    probabilities = masked_softmax.forward(logits, mask, None, None, 1.0, False, x.dtype)
    return rounded_to(scaled(probabilities * output_factor, output_scale), dtype)
