"""What is fixed when a product is compiled."""

from typing import Literal, NamedTuple

from _hpex_kernels.kernel import ITEM_BYTES, Dtype

Fp8 = Literal["float8_e4m3fn", "float8_e5m2"]

FEW_ROWS = 16
SHORT_SUM_ERROR = 2.0**-10
"""What sm_89's short FP8 sums may add to a result's error, as a share of the largest result."""


class Problem(NamedTuple):
    """A is `[rows, depth]` and B `[depth, columns]`. A term of the epilogue that is absent has None for its dtype."""

    a: Fp8 | Dtype
    b: Fp8 | Dtype
    """Both are FP8, or they are the same."""
    a_along_depth: bool
    """Whether A's dense axis is the depth. If not, it is the rows."""
    b_along_depth: bool
    """Whether B's dense axis is the depth, as for the transposed weight of `nn.Linear`. If not, it is the columns."""
    a_scale: Dtype | None
    b_scale: Dtype | None
    bias: Dtype | None
    addend: Dtype | None
    output: Dtype
    few_rows: bool
    """At most `FEW_ROWS`, as in decoding, so that reading B takes all the time."""
    few_tiles: bool
    """Whether large tiles would leave multiprocessors idle. Never so on the CPU."""
    aligned: bool
    """Whether the rows of the output and of the terms are whole, aligned groups of 16 bytes. Always so on the CPU."""
    split: bool = False
    """Whether blocks may share each tile's depth, so that a second stage finishes the sums. Never so on the CPU."""
    in_place: bool = False
    """Whether the output is also the addend. It then has the addend's layout, and the addend's pointer is null."""

    @property
    def is_fp8(self) -> bool:
        return ITEM_BYTES[self.a] == 1
