"""Rows that hold the gate's outputs and the up projection's: in halves, or alternating."""

from hidet.lang import i32, i64

from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.script import primitive, script
from _hpex_kernels.moe.problem import Problem

gates_of = primitive("moe_gates_of", [vec, vec], vec, "__builtin_shuffle(a, b, LANE * 2)")
ups_of = primitive("moe_ups_of", [vec, vec], vec, "__builtin_shuffle(a, b, LANE * 2 + 1)")
_alternate = primitive(
    "moe_alternate", [vec, vec, i32], vec, "__builtin_shuffle(a, b, LANE / 2 + LANE % 2 * LANES + c)"
)


class Projections:
    """`load(pair, row, column, count, inner)` gives a vector of gates and one of ups. `store` takes the same."""

    def __init__(self, problem: Problem, lanes: int):
        items = Elements(problem.dtype, lanes)

        @script
        def load(pair: ~vec, row: items.pointer, column: i64, count: i32, inner: i64):
            if problem.interleaved:
                start = row + 2 * column
                low, high = items.load(start, 2 * count), items.load(start + lanes, 2 * count - lanes)
                pair[0], pair[1] = gates_of(low, high), ups_of(low, high)
            else:
                pair[0], pair[1] = items.load(row + column, count), items.load(row + inner + column, count)

        @script
        def store(pair: ~vec, row: items.pointer, column: i64, count: i32, inner: i64):
            if problem.interleaved:
                items.store(row + 2 * column, _alternate(pair[0], pair[1], 0), 2 * count)
                items.store(row + 2 * column + lanes, _alternate(pair[0], pair[1], lanes // 2), 2 * count - lanes)
            else:
                items.store(row + column, pair[0], count)
                items.store(row + inner + column, pair[1], count)

        self.load, self.store = load, store
