"""FP8 around an op that has none: the op works in float32, and our cast rounds its result once."""

import torch
from torch import Tensor

from hpex_hidet._ops._core.checks import FP8
from hpex_hidet._ops.fp8_cast import Copy, cast, cast_back


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in FP8 else dtype


def widened(tensor: Tensor) -> Tensor:
    return cast_back(tensor, None, torch.float32) if tensor.dtype in FP8 else tensor


def rounded(result: Tensor, dtype: torch.dtype) -> Tensor:
    """For a result that has the dtype `wide(dtype)`."""
    return cast(result, Copy(dtype)).first if dtype in FP8 else result
