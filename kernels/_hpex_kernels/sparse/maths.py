"""Integer arithmetic that stays safe whatever the data holds.

A valid tensor has at most 2^30 items, so positions have 32 bits. Sums of lengths saturate, and a bad length or a bad
pick counts as `SATURATED`. So one comparison of a total with the size that it should have finds any bad data.
"""

from hidet.ir.expr import Expr, if_then_else, logical_and, logical_or
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i32, i64, u8, u16, u32, u64

from _hpex_kernels.lib.script import larger, script, smaller

INDEX = {"int32": i32, "int64": i64}
ITEM = {1: u8, 2: u16, 4: u32, 8: u64}
SATURATED = 2**31 - 1
NO_USE = -1
"""Ends the list of the picks that use one segment."""


def is_below(index: Expr, count: Expr) -> Expr:
    """Whether `0 <= index < count`, in one comparison."""
    return cast(index, u64) < cast(count, u64)


def saturated(length: Expr) -> Expr:
    return cast(smaller(cast(length, u64), u64(SATURATED)), i32)


def saturating_sum(a: Expr, b: Expr) -> Expr:
    return cast(smaller(cast(a, u32) + cast(b, u32), u32(SATURATED)), i32)


def clamped(offset: Expr, size: Expr) -> Expr:
    return cast(larger(smaller(cast(offset, i64), size), i64(0)), i32)


def is_bad_index(index: Expr, rows: Expr) -> Expr:
    """-1 marks a pruned row."""
    return if_then_else(index < 0, index < -1, cast(index, i64) >= cast(rows, i64))


def double_counts(offsets: Expr, bags: Expr, size: Expr) -> Expr:
    """1 if both ends of the first bag need repair, which FBGEMM counts as one warning. There must be a bag."""
    start_is_bad = logical_or(offsets[0] < 0, offsets[0] > size)
    end_is_bad = logical_or(offsets[1] < clamped(offsets[0], size), offsets[1] > size)
    return cast(logical_and(bags > 1, start_is_bad, end_is_bad), i64)


def segment_finder(offset: DataType) -> Function:
    @script
    def segment_at(offsets: ~offset, low: i32, high: i32, position: i32) -> i32:
        """The last segment from `low` to `high` that starts at or before the position, or else `low`."""
        while low < high:
            middle = high - (high - low) // 2
            if offsets[middle] <= position:
                low = middle
            else:
                high = middle - 1
        return low

    return segment_at
