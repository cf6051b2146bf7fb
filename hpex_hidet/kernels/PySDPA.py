from typing import Any

from torch import Tensor

from hpex_hidet._ops.attention.call import Attention
from hpex_hidet.kernels.FusedSDPA import FusedSDPA

__all__ = ["PySDPA", "PySDPAHinted"]


class PySDPA(Attention):
    """`PySDPA.apply(q, k, v, is_causal)` is `FusedSDPA` with no mask or dropout. `with_slice` has no meaning here."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, with_slice: bool = False) -> Any:
        return FusedSDPA.forward(ctx, q, k, v, None, 0.0, is_causal)


class PySDPAHinted(Attention):
    """The same as `PySDPA`: its hints are for Gaudi's compiler."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, is_causal: bool = False, with_slice: bool = True) -> Any:
        return FusedSDPA.forward(ctx, q, k, v, None, 0.0, is_causal)
