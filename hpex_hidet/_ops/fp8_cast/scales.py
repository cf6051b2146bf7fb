"""The forms in which callers give a scale."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops import checks

Scale = Tensor | float | None
"""It multiplies. A tensor broadcasts to the input."""


def constant(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def tensor_and_factor(name: str, scale: Scale) -> tuple[Tensor | None, float]:
    """As the ops take it. A number goes with the launch, and so is never copied to the device."""
    if not isinstance(scale, Tensor):
        return None, 1.0 if scale is None else checks.real_number(name, scale)
    checks.is_tensor(name, scale)
    if scale.dtype is not torch.float32:
        checks.has_dtype(name, scale)
        scale = scale.float()
    return constant(scale), 1.0


def shaped(scale: Scale | Sequence[float], shape: Sequence[int] | None, input: Tensor) -> Scale:
    """From Gaudi's `scale` and `scale_shape`."""
    if isinstance(scale, Sequence):
        numbers = [checks.real_number("scale", number) for number in scale]
        scale = numbers[0] if len(numbers) == 1 else torch.tensor(numbers, dtype=torch.float32, device=input.device)
    if shape is None or scale is None:
        return scale
    count = scale.numel() if isinstance(scale, Tensor) else 1
    if math.prod(shape) != count or any(size < 0 for size in shape):
        raise RuntimeError(f"scale_shape must have as many elements as the scale, {count}, got {list(shape)}")
    return scale.reshape(shape) if isinstance(scale, Tensor) else scale
