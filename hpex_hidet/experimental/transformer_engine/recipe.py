"""How FP8 training chooses its formats and scales."""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

from hpex_hidet._ops.delayed_scaling import MOST_MARGIN
from hpex_hidet.experimental.transformer_engine._arguments import check_callable, check_flag
from hpex_hidet.hpu._arguments import check_int

__all__ = ["DelayedScaling", "Format"]

_LONGEST_HISTORY = 2**16


class _Limits(NamedTuple):
    max_fwd: int
    max_bwd: int


class _HigherPrecision(NamedTuple):
    fprop: bool = False
    dgrad: bool = False
    wgrad: bool = False


class Format(enum.Enum):
    """`HYBRID` is e4m3 in the forward pass and e5m2 in the backward pass.

    The value has what each pass scales its amaxes to. For e4m3 that is Gaudi's 240, and casts saturate at 448.
    """

    E4M3 = _Limits(240, 240)
    E5M2 = _Limits(57344, 57344)
    HYBRID = _Limits(240, 57344)


@dataclass
class DelayedScaling:
    """Every `interval` steps, each scale becomes `2 ** (floor(log2(fp8_max / amax)) - margin)`.

    `amax_compute_algo` picks that amax from the last `amax_history_len`, and `reduce_amax` takes each one's maximum
    over the ranks. `override_linear_precision` keeps `Linear`'s output, input gradient or weight gradient out of FP8.
    """

    margin: int = 0
    interval: int = 1
    fp8_format: Format = Format.HYBRID
    amax_history_len: int = 1
    amax_compute_algo: Literal["max", "most_recent"] | Callable[[Tensor], Tensor] = "most_recent"
    override_linear_precision: tuple[bool, bool, bool] = (False, False, False)
    scaling_factor_compute_algo: Callable[..., Tensor] | None = None
    reduce_amax: bool = True

    def __post_init__(self) -> None:
        check_int("margin", self.margin, -MOST_MARGIN, MOST_MARGIN)
        check_int("interval", self.interval, 1, 2**62)
        if not isinstance(self.fp8_format, Format):
            raise TypeError(f"fp8_format must be a member of Format, got {self.fp8_format!r}")
        check_int("amax_history_len", self.amax_history_len, 1, _LONGEST_HISTORY)
        if not callable(algorithm := self.amax_compute_algo) and algorithm not in ("max", "most_recent"):
            raise ValueError(f"amax_compute_algo must be 'max', 'most_recent' or a function, got {algorithm!r}")
        if not isinstance(overrides := self.override_linear_precision, tuple | list) or len(overrides) != 3:
            raise TypeError(f"override_linear_precision must be three flags, got {overrides!r}")
        for flag in overrides:
            check_flag("each of override_linear_precision", flag)
        self.override_linear_precision = _HigherPrecision(*map(bool, overrides))
        check_callable("scaling_factor_compute_algo", self.scaling_factor_compute_algo)
        check_flag("reduce_amax", self.reduce_amax)
