from typing import Any

from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.autocast import reduction_dtype
from hpex_hidet._ops.softmax import Softmax

__all__ = ["CustomSoftmax"]


class CustomSoftmax(Softmax):
    """`CustomSoftmax.apply(inp, flavor)` is softmax over the last axis.

    Flavor 0 is exact. Flavors 1 and 2 take a cheaper exponential and stay within 1% of it. Gaudi's flavor 2 skips
    the maximum and can overflow; ours does not.
    """

    @staticmethod
    def forward(ctx: Any, inp: Tensor, flavor: int) -> Tensor:
        checks.is_tensor("inp", inp)
        if flavor not in (0, 1, 2):
            raise ValueError(f"flavor must be 0, 1 or 2, got {flavor!r}")
        return Softmax.forward(ctx, inp, reduction_dtype(inp), bool(flavor))
