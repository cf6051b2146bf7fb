"""One task of a matrix product, and how a product is cut into tasks."""

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.loops import out_of_line
from _hpex_kernels.lib.cpu.matmul.blocked import Epilogue, blocked_adder, context_of
from _hpex_kernels.lib.cpu.matmul.operands import Operand, Reader
from _hpex_kernels.lib.cpu.matmul.streamed import streamed_adder
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP, WIDEST, Tiling
from _hpex_kernels.lib.cpu.vector import splat, vec
from _hpex_kernels.lib.script import larger, script, smaller

_SHORTEST = 48  # rows in a task; with fewer, staging the right operand once more costs what another thread gains


def _rows_written(rows: Expr) -> Expr:
    """The last tile of either kind may be a little taller than the rows that are left."""
    return ceil_div(rows, 4) * 4


class Product:
    """`multiply(sums, pitch, a, a_step, picks, b, b_step, rows, columns, depth)` gives one task's block of `a @ b`.

    A task is no larger than `task_rows` and `task_columns` say. Then `sums` needs `size` vectors, in rows of
    `task_columns // lanes`, which is the pitch. Unless `picks` is `NO_PICKS`, row i is number `picks[i]` of `a`,
    whose sum must then run along its lines. Tasks share nothing, and all that they need is on the stack.

    With an `epilogue`, `multiply` also takes its context, and `sums` is only scratch. A task may then be as tall as
    `sums` allows, if it is no wider than the tiling's `block_columns`.
    """

    def __init__(self, left: Operand, right: Operand, tiling: Tiling, target: Target, epilogue: Epilogue | None = None):
        lanes, capacity = target.lanes, tiling.block_rows * tiling.block_columns
        self.left_pointer, self.right_pointer = Reader(left.dtype, lanes).pointer, Reader(right.dtype, lanes).pointer
        self.size = capacity // lanes
        add_blocked, finishes = blocked_adder(left, right, tiling, target, epilogue), epilogue is not None
        few_rows = tiling.few_rows if left.along else 0
        add_streamed = streamed_adder(left, right, tiling, target) if few_rows else None

        @script
        def task_rows(rows: i64, wanted: i64) -> i32:
            """Of equal tasks, in whole tiles. There are `wanted` or more, unless that would leave them too short."""
            tasks = larger(ceil_div(rows, tiling.block_rows), smaller(wanted, rows // _SHORTEST))
            even_share = ceil_div(rows, tasks)
            return cast(smaller(ceil_div(even_share, tiling.tile_rows) * tiling.tile_rows, rows), i32)

        @script
        def task_columns(rows: i32, columns: i64, wanted: i64) -> i32:
            """For tasks of so many rows, of which there should be a multiple of `wanted` side by side."""
            groups = ceil_div(columns, GROUP)
            most = smaller(capacity // GROUP // _rows_written(rows), i32(WIDEST // GROUP))
            tasks = ceil_div(ceil_div(groups, most), wanted) * wanted
            return cast(larger(ceil_div(groups, tasks), i64(1)), i32) * GROUP

        @out_of_line
        @script
        def multiply(
            sums: ~vec,
            pitch: i32,
            a: self.left_pointer,
            a_step: i64,
            picks: ~i32,
            b: self.right_pointer,
            b_step: i64,
            rows: i32,
            columns: i32,
            depth: i64,
            context: context_of(epilogue),
        ):
            task = [sums, pitch, a, a_step, picks, b, b_step, rows, columns, depth]
            if few_rows == 0:  # noqa: SIM114  only this test is made as the script is read
                add_blocked(*task, *context)
            elif rows > few_rows:
                add_blocked(*task, *context)
            else:
                for i in range(_rows_written(rows) * pitch):
                    sums[i] = splat(0.0)
                add_streamed(*task)
                if finishes:
                    epilogue.finish(sums, pitch, 0, 0, rows, columns, *context)

        self.task_rows, self.task_columns, self.multiply = task_rows, task_columns, multiply
