import torch
from torch import Tensor

from hpex_hidet._reference.fp8_cast import rounded_to


def total(input: Tensor, axes: int, dtype: torch.dtype) -> Tensor:
    """Bit i of `axes` says whether to sum along axis i, which is kept."""
    dims = [axis for axis in range(input.dim()) if axes >> axis & 1]
    values = input if input.dtype is torch.float64 else input.float()
    return rounded_to(values.sum(dims, keepdim=True) if dims else values, dtype)
