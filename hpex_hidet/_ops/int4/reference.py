import torch
from torch import Tensor

from hpex_hidet._ops._core.reference import widened


def unpacked(packed: Tensor, signed: bool) -> Tensor:
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=packed.device)
    values = (packed[..., None] >> shifts & 15).flatten(-2)
    return (values ^ 8) - 8 if signed else values


def dequantize(input: Tensor, scale: Tensor, zero_point: Tensor | None, signed: bool, dtype: torch.dtype) -> Tensor:
    values, scale = unpacked(input, signed), widened(scale)
    if not values.numel():
        return values.to(dtype)
    by_group = values.view(-1, values.numel() // scale.numel(), values.shape[-1]).to(scale.dtype)
    if zero_point is not None:
        zero_point = zero_point if zero_point.is_floating_point() else unpacked(zero_point, signed)
        by_group = by_group - zero_point.reshape(len(by_group), 1, -1)
    return (by_group * scale.reshape(len(by_group), 1, -1)).view(values.shape).to(dtype)
