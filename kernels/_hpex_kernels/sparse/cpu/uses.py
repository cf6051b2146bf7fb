"""The gradient of a permutation that may repeat: each source sums over the picks that use it, in a fixed order."""

from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.type import BaseType
from hidet.lang import cast, i32, i64

from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.vector import splat
from _hpex_kernels.lib.script import script
from _hpex_kernels.sparse.maths import INDEX, NO_USE


def linker(permute_dtype: str) -> Function:
    pick = INDEX[permute_dtype]

    @script
    def link_uses(permute: ~pick, latest: ~i32, earlier: ~i32, rows: i64, picks: i64):
        """`latest[row]` starts a list of the picks of that row, and `earlier[pick]` continues it."""
        for row in range(cast(rows, i32)):
            latest[row] = NO_USE
        for use in range(cast(picks, i32)):
            earlier[use] = latest[permute[use]]
            latest[permute[use]] = use

    return link_uses


def adder(elements: Elements, lanes: int, place_type: BaseType, place: Callable[[Expr, Expr], Expr]) -> Function:
    """`place(places, use)` is how far into `grad` a use lies."""

    @script
    def add_uses(
        target: elements.pointer, grad: elements.pointer, count: i32, latest: i32, earlier: ~i32, places: place_type
    ):
        for column, width in chunks(count, lanes):
            total, use = splat(0.0), latest
            while use != NO_USE:
                total = total + elements.load(grad + place(places, use) + column, width)
                use = earlier[use]
            elements.store(target + column, total, width)

    return add_uses
