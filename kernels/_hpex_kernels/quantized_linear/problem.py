"""The layout of small weights, and what is fixed when their product is compiled.

A block is `GROUP` inputs of each of `PANEL` outputs. Zero weights fill up the last blocks on both axes.

    codes     int32      [panels, groups, bits, PANEL]
    scales    bfloat16   [panels, groups, PANEL]

A weight is `(code - 2 ** (bits - 1)) * scale`, where the code is unsigned. A word holds `32 // bits` consecutive codes
of one output: the even ones in its low half and the odd ones in its high half, each from the lowest bits up. So one
shift and one mask give two neighbours in the sum as a pair of 16-bit numbers, which is what both targets multiply.

Every program takes these parameters, and may take more of its own:

    x                       rows of `depth` items, `x_step` apart
    codes, scales           dense
    bias                    dense, null if absent
    out                     dense, `[rows, columns]`
    rows, columns, depth    i64, from 1 to 2**30; only the depth can be 0
    x_step                  i64
"""

from typing import NamedTuple

from _hpex_kernels.kernel import Dtype

GROUP, PANEL = 32, 16
FEW_ROWS = 16


class Problem(NamedTuple):
    bits: int
    dtype: Dtype
    """Of the input, the bias and the output."""
    has_bias: bool
    few_rows: bool
    """At most `FEW_ROWS`, as in decoding, so that reading the weights takes all the time."""
    aligned: bool
    """Whether the rows of the input, the output and the bias are whole, aligned groups of 16 bytes. So on any CPU."""
