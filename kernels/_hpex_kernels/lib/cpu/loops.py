"""The loops of a CPU kernel: over workers, and along a row."""

from collections.abc import Sequence
from typing import Any

from hidet.ir.expr import Expr, Var, convert
from hidet.ir.func import Function
from hidet.ir.stmt import ForStmt, ForStmtAttr, IfStmt, SeqStmt, Stmt
from hidet.ir.tools import rewrite
from hidet.lang import cast, i32, repeat, spatial
from hidet.lang.constructs.loops import HidetLoopIterable

from _hpex_kernels.kernel import ceil_div

thread_count = Var(None, i32, name="threads")
"""How many threads torch allows. A stage can read it; the functions that it calls cannot."""


class parallel(HidetLoopIterable):
    """`for worker in parallel(count)`: runs the workers on torch's OpenMP threads.

    Equal workers go to the threads in order, so a thread finds in its cache what it wrote in the previous op.
    `uneven` ones go to whichever thread is free.
    """

    def __init__(self, count: Expr, uneven: bool = False):
        self.count, self.uneven = count, uneven

    def num_loop_vars(self) -> int:
        return 1

    def generate_loop_statement(self, loop_vars: Sequence[Var], body: Stmt) -> Stmt:
        attribute = ForStmtAttr(parallel=True)
        attribute.schedule = "dynamic" if self.uneven else "static"
        return ForStmt(loop_vars[0], self.count, body, attr=attribute)


def in_registers(*shape: int) -> Any:
    """One worker's loops, unrolled by Hidet, after which g++ reliably keeps a tile that they index in registers."""
    return repeat(*shape, attrs="u+" * len(shape)).on(0)


def out_of_line(function: Function) -> Function:
    """Compiles a `script` function once, with all the registers to itself. Others are copied into each caller."""
    function.attrs["cpu.out_of_line"] = True
    return function


def share_of(tasks: Expr, workers: Expr) -> Any:
    """The task mapping that gives each worker one run of consecutive tasks. The last run may pass the end."""
    return spatial(cast(workers, i32)) * repeat(cast(ceil_div(tasks, workers), i32))


class chunks(HidetLoopIterable):
    """`for column, count in chunks(width, lanes)`: walks a row one vector at a time.

    The body is generated apart for the last, partial vector, so `count` is a constant everywhere else.
    With `ways`, the loop takes that many vectors a turn and yields `way, column, count`.
    """

    def __init__(self, width: Expr | int, lanes: int, ways: int | None = None):
        self.width, self.lanes, self.ways = cast(width, i32), lanes, ways

    def num_loop_vars(self) -> int:
        return 3 if self.ways else 2

    def generate_loop_statement(self, loop_vars: Sequence[Var], body: Stmt) -> Stmt:
        lanes, ways = self.lanes, self.ways or 1

        def step(way: int, vector: Expr, count: Expr | int) -> Stmt:
            values = convert((way, vector * lanes, count))[-len(loop_vars) :]
            return rewrite(body, dict(zip(loop_vars, values)), clone_internal_var=True)

        vectors, left_over = self.width // lanes, self.width % lanes
        turn, extra = Var("turn", i32), Var("extra", i32)
        whole_turn = SeqStmt([step(way, turn * ways + way, lanes) for way in range(ways)])
        loops = [ForStmt(turn, vectors // ways, whole_turn, attr=ForStmtAttr())]
        if ways > 1:
            loops.append(ForStmt(extra, vectors % ways, step(0, vectors // ways * ways + extra, lanes)))
        return SeqStmt([*loops, IfStmt(left_over > 0, step(0, vectors, left_over))])
