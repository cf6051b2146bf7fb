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

    A thread keeps its chunks in `slots` groups of registers. When the row is not held there is only one slot,
    and every pass loads it again.
    """

    def __init__(self, schedule: CudaRows, capacity: int):
        self.threads, self.rows, self.held = schedule.threads, schedule.rows, schedule.held
        self.lanes, self.unroll = schedule.lanes, schedule.unroll
        self.block_threads = self.threads * self.rows
        self.slots = ceil_div(capacity, self.threads * self.lanes) if self.held else 1
        self.registers = [self.slots, self.lanes]
        self.row = threadIdx.x // self.threads
        self.member = threadIdx.x % self.threads

    def reducer(self, combine: Callable[[Expr, Expr], Expr]) -> Function:
        return reduce_threads(combine, self.threads, self.rows)

    def row_to_read(self, row: Expr, rows: Expr) -> Expr:
        """Threads past the last row must still join each reduction, so they read that row again and store nothing."""
        return smaller(row, cast(rows, i32) - 1)

    def chunks(self, width: Expr | int) -> Any:
        """`for slot, column in tile.chunks(width)`: this thread's part of a row. `lanes` must divide `width`."""
        return _Chunks(self, cast(width, i32))


class _Chunks(HidetLoopIterable):
    def __init__(self, tile: RowTile, width: Expr):
        self.tile, self.width = tile, width

    def num_loop_vars(self) -> int:
        return 2

    def generate_loop_statement(self, loop_vars: Sequence[Var], body: Stmt) -> Stmt:
        tile, turn, member = self.tile, Var("turn", i32), Var("member", i32)
        if tile.held:
            turns, slot = repeat(tile.slots, 1, attrs="u."), turn
        else:
            turns, slot = (
                repeat(ceil_div(self.width, tile.threads * tile.lanes), 1, attrs=f"u{tile.unroll}."),
                convert(0),
            )
        column = (turn * tile.threads + member) * tile.lanes
        guarded = IfStmt(column < self.width, rewrite(body, dict(zip(loop_vars, (slot, column)))))
        return (turns * spatial(1, tile.threads)).on(tile.member).generate_loop_statement([turn, member], guarded)
