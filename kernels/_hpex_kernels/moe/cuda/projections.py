"""Rows that hold the gate's outputs and the up projection's: in halves, or alternating.

A thread holds two pieces of such a row as they lie in memory, and `gate_at` and `up_at` find its values in them.
"""

from hidet.ir.expr import Expr
from hidet.lang import f32, i32, i64

from _hpex_kernels.kernel import access_lanes
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import fast_exp, precise_exp
from _hpex_kernels.lib.script import script
from _hpex_kernels.moe.maths import Gate
from _hpex_kernels.moe.problem import MatrixProblem, Problem


def lanes_for(problem: Problem | MatrixProblem) -> int:
    return access_lanes(problem.dtype) if problem.aligned else 1


def scalar_gate(problem: Problem) -> Gate:
    return Gate(problem.activation, f32, precise_exp if problem.dtype == "float32" else fast_exp)


class Projections:
    """`load(both, row, column, inner)` reads what gives the gated values from `column` on. `store` takes the same."""

    def __init__(self, problem: Problem):
        self._lanes = lanes = lanes_for(problem)
        self._interleaved, items = problem.interleaved, Elements(problem.dtype, lanes)

        def place(row: Expr, column: Expr, inner: Expr, piece: int) -> Expr:
            return row + (2 * column + piece * lanes if problem.interleaved else piece * inner + column)

        @script
        def load(both: ~f32, row: items.pointer, column: i32, inner: i64):
            items.load(both, place(row, column, inner, 0))
            items.load(both + lanes, place(row, column, inner, 1))

        @script
        def store(both: ~f32, row: items.pointer, column: i32, inner: i64):
            items.store(place(row, column, inner, 0), both)
            items.store(place(row, column, inner, 1), both + lanes)

        self.load, self.store = load, store

    def gate_at(self, i: Expr) -> Expr:
        return 2 * i if self._interleaved else i

    def up_at(self, i: Expr) -> Expr:
        return 2 * i + 1 if self._interleaved else self._lanes + i
