"""The product on the CPU. A task is a block of one matrix of the output, which it sums on its stack and stores once."""

from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, i32, i64, register_tensor, void_p

from _hpex_kernels.gemm.cpu_schedule import CpuSchedule
from _hpex_kernels.gemm.parameters import BatchSizes, Layout
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Dtype, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel
from _hpex_kernels.lib.cpu.matmul.operands import Operand
from _hpex_kernels.lib.cpu.matmul.product import Product
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.matmul.tiling import GROUP
from _hpex_kernels.lib.cpu.vector import add, first_lane, splat, vec
from _hpex_kernels.lib.rows import row_offset
from _hpex_kernels.lib.script import script, smaller


@script
def _offset(batch: i32, row: i64, column: i64, batch_sizes: BatchSizes, layout: Layout) -> i64:
    return row_offset(batch, *batch_sizes, layout[2], layout[3], layout[4]) + row * layout[0] + column * layout[1]


def _times(a: Expr, b: Expr) -> Expr:
    return a * b


def _term_applier(dtype: Dtype | None, lanes: int, combine: Callable[[Expr, Expr], Expr]):
    """Puts one term of the epilogue, if it exists, on a row of sums. The place is that of the first sum."""
    elements, exists = Elements(dtype or "float32", lanes), dtype is not None

    @script
    def apply_term(
        sums: ~vec, width: i32, term: void_p, batch: i32, row: i64, first: i64, batch_sizes: BatchSizes, layout: Layout
    ):
        if exists:
            start = cast(term, elements.pointer) + _offset(batch, row, first, *batch_sizes, *layout)
            if layout[1] == 0:
                same = splat(first_lane(elements.load(start, 1)))
                for j in range(ceil_div(width, lanes)):
                    sums[j] = combine(sums[j], same)
            else:
                for column, count in chunks(width, lanes):
                    sums[column // lanes] = combine(sums[column // lanes], elements.load(start + column, count))

    return apply_term


def gemm(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, outputs = target.lanes, Elements(problem.output, target.lanes)
    left, right = Operand(problem.a, problem.a_along_depth), Operand(problem.b, problem.b_along_depth)
    product = Product(left, right, schedule, target)
    a_line_axis, b_line_axis = 0 if left.along else 1, 1 if right.along else 0
    scale_by_a, scale_by_b = (_term_applier(dtype, lanes, _times) for dtype in (problem.a_scale, problem.b_scale))
    add_bias, add_addend = (_term_applier(dtype, lanes, add) for dtype in (problem.bias, problem.addend))

    @script
    def gemm(
        a: product.left_pointer,
        b: product.right_pointer,
        a_scale: void_p,
        b_scale: void_p,
        bias: void_p,
        addend: void_p,
        out: outputs.pointer,
        partials: ~f32,
        scale: f32,
        batches: i64,
        rows: i64,
        columns: i64,
        depth: i64,
        batch_sizes: BatchSizes,
        a_layout: Layout,
        b_layout: Layout,
        a_scale_layout: Layout,
        b_scale_layout: Layout,
        bias_layout: Layout,
        addend_layout: Layout,
        workers: i64,
        splits: i64,
    ):
        task_rows = product.task_rows(rows, ceil_div(workers, batches * ceil_div(columns, GROUP)))
        down = ceil_div(rows, task_rows)
        task_columns = product.task_columns(task_rows, columns, ceil_div(workers, batches * down))
        across = ceil_div(columns, task_columns)
        for worker in parallel(workers):
            sums, pitch = register_tensor(vec, [product.size]), task_columns // lanes
            task = cast(worker, i64)
            while task < batches * down * across:
                batch = task // (down * across)
                top, first = task % down * task_rows, task // down % across * task_columns
                height = cast(smaller(rows - top, cast(task_rows, i64)), i32)
                width = cast(smaller(columns - first, cast(task_columns, i64)), i32)
                a_rows = a + _offset(batch, top, 0, *batch_sizes, *a_layout)
                b_columns = b + _offset(batch, 0, first, *batch_sizes, *b_layout)
                steps = [a_layout[a_line_axis], b_layout[b_line_axis]]
                product.multiply(sums, pitch, a_rows, steps[0], NO_PICKS, b_columns, steps[1], height, width, depth)

                for i in range(height):
                    row = ~sums[i * pitch]
                    place = [batch, top + i, first, batch_sizes[0], batch_sizes[1]]
                    for j in range(ceil_div(width, lanes)):
                        row[j] *= scale
                    scale_by_a(row, width, a_scale, *place, *a_scale_layout)
                    scale_by_b(row, width, b_scale, *place, *b_scale_layout)
                    add_bias(row, width, bias, *place, *bias_layout)
                    result = out + (batch * rows + top + i) * columns + first
                    if problem.in_place:
                        result = out + _offset(*place, *addend_layout)
                        add_addend(row, width, out, *place, *addend_layout)
                    else:
                        add_addend(row, width, addend, *place, *addend_layout)
                    for column, count in chunks(width, lanes):
                        outputs.store(result + column, row[column // lanes], count)
                task += workers

    return [gemm]
