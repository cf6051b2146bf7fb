"""Where the rows of a block of keys or values lie: a stride apart, or in pages."""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.lang import i32, i64, meta

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.sequences import page_at
from _hpex_kernels.lib.rows import Strides
from _hpex_kernels.lib.script import script, smaller

Paging = meta.types([~i32, i32, i32])
"""What `Sequences.paging` gives."""


@script
def list_rows(offsets: ~i64, size: i32, first: i32, end: i32, strides: Strides, paging: Paging):
    """The offsets of `size` keys from `first` on. Those from `end` on repeat the one before."""
    table, pages, page_size = paging
    count, done, page, slot = smaller(end - first, size), 0, first // page_size, first % page_size
    while done < count:
        run, start = smaller(page_size - slot, count - done), page_at(table, page, pages) * strides[0]
        for i in range(run):
            offsets[done + i] = start + (slot + i) * strides[2]
        done, page, slot = done + run, page + 1, 0
    for i in range(size - count):
        offsets[count + i] = offsets[count - 1]


class KeyRows:
    """Rows are a pointer and their `Steps`, which are a stride or what `list_rows` made."""

    def __init__(self, problem: Problem):
        self._are_listed = problem.packed == "pages"
        self.Steps = ~i64 if self._are_listed else i64

    def at(self, rows: Expr, steps: Expr, index: Expr) -> Expr:
        return rows + (steps[index] if self._are_listed else index * steps)

    def after(self, rows: Expr, steps: Expr, count: Expr) -> Sequence[Expr]:
        return [rows, steps + count] if self._are_listed else [rows + count * steps, steps]
