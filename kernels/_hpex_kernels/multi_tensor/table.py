"""Reading the table that the host makes of a list of tensors. `schedule.py` gives its layout."""

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.script import script
from _hpex_kernels.multi_tensor.schedule import ROW_INTEGERS


def field(name: str, table: Expr, rows: Expr, row: Expr) -> Expr:
    return table[ROW_INTEGERS.index(name) * cast(rows, i32) + row]


def address(column: int, table: Expr, rows: Expr, row: Expr) -> Expr:
    return table[(len(ROW_INTEGERS) + column) * cast(rows, i32) + row]


def chunks_of(size: int, table: Expr, rows: Expr, row: Expr) -> Expr:
    return cast(ceil_div(field("size", table, rows, row), size), i32)


@script
def find_row(table: ~i64, rows: i64, chunk: i32) -> i32:
    """The last row that starts at or before the chunk, which passes over empty rows."""
    low, high = 0, cast(rows, i32)
    while low + 1 < high:
        middle = (low + high) // 2
        if field("first_chunk", table, rows, middle) <= chunk:
            low = middle
        else:
            high = middle
    return low
