"""The casts' arguments. Each scale is a float32 tensor, or else the `factor` that goes with it."""

from typing import NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core.arguments import Arguments


class Wanted(NamedTuple):
    """One copy."""

    scale: Tensor | None
    dtype: torch.dtype
    factor: float
    stochastic: bool = False
    plain: bool = True
    transposed: bool = False


class Cast(Arguments):
    input: Tensor
    scale: Tensor | None
    second_scale: Tensor | None
    seed: Tensor | None
    amax: bool
    dtype: torch.dtype | None
    factor: float
    stochastic: bool
    plain: bool
    transposed: bool
    second_dtype: torch.dtype | None
    second_factor: float
    second_stochastic: bool
    second_plain: bool
    second_transposed: bool

    @property
    def copies(self) -> list[Wanted]:
        both = (Wanted(*(getattr(self, which + name) for name in Wanted._fields)) for which in ("", "second_"))
        return [copy for copy in both if copy.dtype is not None]


class CastBack(Arguments):
    input: Tensor
    scale: Tensor | None
    factor: float
    dtype: torch.dtype


class FittedCast(Arguments):
    """With a `seed`, the first copy rounds stochastically. With a `second_scale`, there is a second in e5m2."""

    input: Tensor
    scale: Tensor
    second_scale: Tensor | None
    seed: Tensor | None
    is_e5m2: bool
    margin: int

    @property
    def copies(self) -> list[Wanted]:
        dtype = torch.float8_e5m2 if self.is_e5m2 else torch.float8_e4m3fn
        first = Wanted(self.scale, dtype, 1.0, self.seed is not None)
        return [first] if self.second_scale is None else [first, Wanted(self.second_scale, torch.float8_e5m2, 1.0)]
