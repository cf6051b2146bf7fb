"""How the threads of a block cover its rows."""

from collections.abc import Callable, Sequence
from typing import Any

from hidet.ir.expr import Expr, Var, convert
from hidet.ir.func import Function
from hidet.ir.stmt import IfStmt, Stmt
from hidet.ir.tools import rewrite
from hidet.lang import cast, i32, repeat, spatial
from hidet.lang.constructs.loops import HidetLoopIterable
from hidet.lang.cuda import threadIdx

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.reduce import reduce_threads
from _hpex_kernels.lib.script import smaller
from _hpex_kernels.row_schedule import CudaRows


class RowTile:
    """Each row of a block has `threads` threads, which take its chunks of `lanes` values in turn.

    A thread keeps a batch of chunks in `slots` groups of registers. A row that is held is one batch. Any other
    is several, and every pass loads them again.
    """

    def __init__(self, schedule: CudaRows, capacity: int):
        self.threads, self.rows, self.held = schedule.threads, schedule.rows, schedule.held
        self.lanes, self.block_threads = schedule.lanes, self.threads * self.rows
        self.slots = ceil_div(capacity, self.threads * self.lanes) if self.held else schedule.unroll
        self.registers = [self.slots, self.lanes]
        self.row = threadIdx.x // self.threads
        self.member = threadIdx.x % self.threads

    def reducer(self, combine: Callable[[Expr, Expr], Expr]) -> Function:
        return reduce_threads(combine, self.threads, self.rows)

    def row_to_read(self, row: Expr, rows: Expr) -> Expr:
        """Threads past the last row must still join each reduction, so they read that row again and store nothing."""
        return smaller(row, cast(rows, i32) - 1)

    def batches(self, begin: Expr | int, end: Expr | int) -> Any:
        """`for start in tile.batches(begin, end)`: the first column of each. A held row must begin at 0."""
        step = self.slots * self.threads * self.lanes
        turns = repeat(1) if self.held else repeat(ceil_div(end - begin, step), attrs="u1")
        return _Loop(turns.on(0), 1, lambda turn: [0 if self.held else begin + turn * step])

    def chunks(self, end: Expr | int, start: Expr | int = 0) -> Any:
        """`for slot, column in tile.chunks(end, start)`: this thread's part of a batch, as far as the column `end`."""
        mapping = repeat(self.slots, 1, attrs="u.") * spatial(1, self.threads)
        return _Loop(
            mapping.on(self.member),
            2,
            lambda slot, member: [slot, start + (slot * self.threads + member) * self.lanes],
            lambda slot, column: column < cast(end, i32),
        )


class _Loop(HidetLoopIterable):
    """A loop whose variables are worked out from a mapping's tasks, and which skips those that fail a condition."""

    def __init__(
        self,
        tasks: HidetLoopIterable,
        rank: int,
        variables: Callable[..., Sequence[Expr | int]],
        condition: Callable[..., Expr] | None = None,
    ):
        self.tasks, self.indices = tasks, [Var("turn", i32) for _ in range(rank)]
        self.variables, self.condition = [*map(convert, variables(*self.indices))], condition

    def num_loop_vars(self) -> int:
        return len(self.variables)

    def generate_loop_statement(self, loop_vars: Sequence[Var], body: Stmt) -> Stmt:
        body = rewrite(body, dict(zip(loop_vars, self.variables, strict=True)))
        guarded = IfStmt(self.condition(*self.variables), body) if self.condition else body
        return self.tasks.generate_loop_statement(self.indices, guarded)
