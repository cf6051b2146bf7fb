"""What a forward pass keeps of each row for the backward one: its largest logit, and the reciprocal of its sum.

The CUDA kernels keep that logit in base 2, unless there is a bias. Where PyTorch stands in for one pass, the other
may still be a kernel, so it keeps to the same unit.
"""

import math

import torch
from torch import Tensor

from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import device_for


def _unit(device: Device | str | None, dtype: torch.dtype, has_bias: bool) -> float:
    """What a kept logit is multiplied by to give a natural one."""
    is_cuda = not (device is None or isinstance(device, str) or device.target.is_cpu)
    return math.log(2) if is_cuda and not has_bias and dtype is not torch.float64 else 1.0


def _is_bias(mask: Tensor | None) -> bool:
    return mask is not None and mask.is_floating_point()


def natural_tops(statistics: Tensor, dtype: torch.dtype, has_bias: bool) -> Tensor:
    return statistics[..., :1] * _unit(device_for(statistics.device), dtype, has_bias)


def as_kept_on(device: Device | str, natural: Tensor, mask: Tensor | None) -> Tensor:
    """From the reference's statistics."""
    tops = (natural[..., :1] / _unit(device, natural.dtype, _is_bias(mask))).clamp(min=torch.finfo(natural.dtype).min)
    return torch.cat([tops, natural[..., 1:]], -1)


def log_sums(device: Device | None, statistics: Tensor, mask: Tensor | None) -> Tensor:
    """Each row's logarithm of its sum of weights, which is the same whatever they were taken relative to."""
    tops, reciprocals = statistics.unbind(-1)
    return (tops * _unit(device, statistics.dtype, _is_bias(mask)) - reciprocals.log()).where(reciprocals != 0, 0)
