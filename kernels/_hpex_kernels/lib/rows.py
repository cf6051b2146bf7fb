"""Finding a row of a strided tensor. The host folds its leading axes into three."""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64, meta

from _hpex_kernels.lib.script import script

Rows = meta.types([i64] * 5)
"""The sizes of the two inner axes, then the stride of each axis in elements. The innermost axis comes first."""


@script
def row_offset(row: i32, inner: i32, middle: i32, inner_stride: i64, middle_stride: i64, outer_stride: i64) -> i64:
    """Call it as `row_offset(row, *layout)`, with a parameter of type `Rows`."""
    if row < inner:  # every row of a dense tensor, which so pays for no division
        return cast(row, i64) * inner_stride
    plane = row // inner
    return (row % inner) * inner_stride + (plane % middle) * middle_stride + (plane // middle) * outer_stride


Strides = meta.types([i64] * 3)
"""The strides of three axes whose sizes several tensors share."""


def offset_at(index: Sequence[Expr], strides: Sequence[Expr]) -> Expr:
    return index[0] * strides[0] + index[1] * strides[1] + index[2] * strides[2]
