"""What the targets share: each copy's parameters, its scale, and the running maximum."""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import DataType, PointerType
from hidet.lang import cast, f32, i32, i64, meta, u8, u32, u64

from _hpex_kernels.fp8_cast.schedule import ROW_ALIGNMENT, Copy
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.lanewise import from_bits, to_bits, word_if_nan
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script

Scale = meta.types([~f32, f32, *Rows.arg_types])
"""A tensor, the number that stands in if that is null, and the tensor's rows."""


class Parameters:
    """A stage takes `tensors: Tensors` and `scalars: Scalars`, in which each copy has its part."""

    def __init__(self, plain_pointers: Sequence[PointerType]):
        self.Tensors = meta.types([kind for plain in plain_pointers for kind in (plain, ~u8, ~f32)])
        self.Scalars = meta.types(Scale.arg_types[1:] * len(plain_pointers))

    @staticmethod
    def plain(number: int, tensors: Sequence[Expr]) -> Expr:
        return tensors[3 * number]

    @staticmethod
    def transposed(number: int, tensors: Sequence[Expr]) -> Expr:
        return tensors[3 * number + 1]

    @staticmethod
    def scale(number: int, tensors: Sequence[Expr], scalars: Sequence[Expr]) -> list[Expr]:
        count = len(Scale.arg_types) - 1
        return [tensors[3 * number + 2], *scalars[count * number :][:count]]


def padded(rows: Expr) -> Expr:
    """The length of a transposed row."""
    return ceil_div(rows, ROW_ALIGNMENT) * i64(ROW_ALIGNMENT)


def bits_in_bfloat16(value: Expr) -> Expr:
    """Rounded to nearest even. A NaN stays one if its low half is zero."""
    return to_bits(value) + u32(0x7FFF) + (to_bits(value) >> u32(16) & u32(1)) & u32(0xFFFF0000)


def scale_rounder(in_bfloat16: bool, real: DataType) -> Function:
    @script
    def rounded(scale: real) -> real:
        if in_bfloat16:
            return from_bits(word_if_nan(scale, u32(0x7FC00000), bits_in_bfloat16(scale)))
        return scale

    return rounded


def row_scaler(copy: Copy, in_bfloat16: bool) -> Function:
    """`scale_of(row, *scale)`, where a row has only one."""
    rounded = scale_rounder(in_bfloat16, f32)

    @script
    def scale_of(row: i32, scales: ~f32, number: f32, layout: Rows) -> f32:
        if copy.scale == "rows":
            return rounded(scales[row_offset(row, *layout)])
        if copy.scale == "one":
            if cast(scales, u64) != 0:
                return rounded(scales[0])
        return rounded(number)

    return scale_of


@script
def scales_of(row: i32, scales: ~f32, number: f32, layout: Rows) -> ~f32:
    """`scales_of(row, *scale)`, where a row has one for each column."""
    return scales + row_offset(row, *layout)
