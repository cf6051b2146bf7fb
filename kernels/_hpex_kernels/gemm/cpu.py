"""The product on the CPU. A task is a block of one matrix of the output, which it sums on its stack and stores once."""

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, i32, i64, meta, register_tensor, u8, void_p

from _hpex_kernels.gemm.cpu_schedule import CpuSchedule
from _hpex_kernels.gemm.parameters import BatchSizes, Layout
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Dtype, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel
from _hpex_kernels.lib.cpu.matmul.operands import Operand
from _hpex_kernels.lib.cpu.matmul.product import Product
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.vector import first_lane, splat, vec
from _hpex_kernels.lib.rows import row_offset
from _hpex_kernels.lib.script import script, smaller


@script
def _offset(batch: i32, row: i64, column: i64, batch_sizes: BatchSizes, layout: Layout) -> i64:
    return row_offset(batch, *batch_sizes, layout[2], layout[3], layout[4]) + row * layout[0] + column * layout[1]


def _term_applier(dtype: Dtype | None, lanes: int, multiplies: bool):
    """`apply(sums, term, offset, column_stride, width)` puts a term of the epilogue on a row of sums, if it exists."""
    elements, exists = Elements(dtype or "float32", lanes), dtype is not None

    def combine(sums: Expr, term: Expr) -> Expr:
        return sums * term if multiplies else sums + term

    @script
    def apply_term(sums: ~vec, term: void_p, offset: i64, column_stride: i64, width: i32):
        if exists:
            start = cast(term, elements.pointer) + offset
            if column_stride == 0:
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
    terms = (problem.a_scale, True), (problem.b_scale, True), (problem.bias, False), (problem.addend, False)
    appliers = [_term_applier(dtype, lanes, multiplies) for dtype, multiplies in terms]

    @script
    def fp8_gemm(
        a: ~u8,
        b: ~u8,
        a_scale: void_p,
        b_scale: void_p,
        bias: void_p,
        addend: void_p,
        out: outputs.pointer,
        scratch: ~u8,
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
    ):
        task_rows = product.task_rows(rows)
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
                a_step, b_step = left.stored(a_layout[0], a_layout[1])[0], right.stored(b_layout[1], b_layout[0])[0]
                product.multiply(sums, pitch, a_rows, a_step, NO_PICKS, b_columns, b_step, height, width, depth)

                layouts = [a_scale_layout, b_scale_layout, bias_layout, addend_layout]
                for i in range(height):
                    row = ~sums[i * pitch]
                    for j in range(ceil_div(width, lanes)):
                        row[j] *= scale
                    for apply, term, layout in meta.each(
                        list(zip(appliers, [a_scale, b_scale, bias, addend], layouts))
                    ):
                        apply(row, term, _offset(batch, top + i, first, *batch_sizes, *layout), layout[1], width)
                    result = out + (batch * rows + top + i) * columns + first
                    for column, count in chunks(width, lanes):
                        outputs.store(result + column, row[column // lanes], count)
                task += workers

    return [fp8_gemm]
