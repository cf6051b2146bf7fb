"""The forms in which callers give a scale to the FP8 ops."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks

Scale = Tensor | float | None
"""It multiplies, and gets no gradient."""


def constant(tensor: Tensor) -> Tensor:
    return tensor.detach() if tensor.requires_grad else tensor


def tensor_and_factor(
    name: str, scale: Scale, dtypes: Sequence[torch.dtype] = (torch.float32,)
) -> tuple[Tensor | None, float]:
    """For an op that reads those dtypes. A number goes with the launch, and so is never copied to the device."""
    if not isinstance(scale, Tensor):
        return None, 1.0 if scale is None else checks.real_number(name, scale)
    checks.is_tensor(name, scale)
    if scale.dtype not in dtypes:
        checks.has_dtype(name, scale)
        scale = scale.float()
    return constant(scale), 1.0


def unlisted(name: str, scale: Scale | Sequence[float], input: Tensor) -> Scale:
    """A list becomes its only number, or a tensor beside the input."""
    if not isinstance(scale, Sequence):
        return scale
    numbers = [checks.real_number(name, number) for number in scale]
    return numbers[0] if len(numbers) == 1 else torch.tensor(numbers, dtype=torch.float32, device=input.device)


def shaped(name: str, shape: Sequence[int] | None, scale: Scale) -> Scale:
    """By Gaudi's `scale_shape`, or another argument like it."""
    if shape is None or scale is None:
        return scale
    count = scale.numel() if isinstance(scale, Tensor) else 1
    if math.prod(shape) != count or any(size < 0 for size in shape):
        raise RuntimeError(f"{name} must have as many elements as the scale, {count}, got {list(shape)}")
    return scale.reshape(shape) if isinstance(scale, Tensor) else scale


def check_single(name: str, scale: Tensor | None, input: Tensor) -> None:
    """For a kernel that reads one float32."""
    if scale is not None:
        checks.has_dtype(name, scale, (torch.float32,))
        checks.is_beside(name, scale, input)
        if scale.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {list(scale.shape)}")
