import enum
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.rms_norm import RmsNorm

__all__ = ["FusedRMSNorm", "RmsNormBwdMode"]


class RmsNormBwdMode(enum.Enum):
    """Chooses among Gaudi's backward kernels, and has no meaning here."""

    DEFAULT = 0
    STATIC_CASE_WIDTH_PARTITIONING = 1


class FusedRMSNorm(RmsNorm):
    """`FusedRMSNorm.apply(data_in, gamma, eps)` is `data_in / sqrt(mean(data_in**2) + eps) * gamma` on the last axis.

    Unequal dtypes give float32. `use_stages`, `bwd_mode` and `fast_math` choose among Gaudi's kernels, and have no
    meaning here.
    """

    @staticmethod
    def forward(
        ctx: Any,
        data_in: Tensor,
        gamma: Tensor,
        eps: float,
        use_stages: bool = True,
        bwd_mode: int = 0,
        fast_math: bool = False,
    ) -> Tensor:
        checks.is_tensor("data_in", data_in)
        checks.is_tensor("gamma", gamma)
        dtype = data_in.dtype
        if gamma.dtype is not dtype:
            checks.has_dtype("data_in", data_in)
            checks.has_dtype("gamma", gamma)
            dtype = torch.promote_types(dtype, gamma.dtype)
        return RmsNorm.forward(ctx, data_in, gamma, checks.real_number("eps", eps), dtype)
