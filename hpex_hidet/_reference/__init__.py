"""Each op in plain PyTorch: the definition that kernels are compared with, and the fallback where there are none."""

import torch
from torch import Tensor


def widened(tensor: Tensor) -> Tensor:
    """In the dtype that arithmetic is done in: float32, or float64 for float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
