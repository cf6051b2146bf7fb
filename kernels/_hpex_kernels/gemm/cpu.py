"""The product on the CPU. A task is a block of one matrix of the output, which it sums on its stack and stores once."""

from collections.abc import Callable

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, i32, i64, meta, register_tensor

from _hpex_kernels.gemm.cpu_schedule import CpuSchedule
from _hpex_kernels.gemm.parameters import BatchSizes, Layout
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Dtype, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, out_of_line, parallel
from _hpex_kernels.lib.cpu.matmul.blocked import Epilogue
from _hpex_kernels.lib.cpu.matmul.operands import Operand
from _hpex_kernels.lib.cpu.matmul.product import Product
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.vector import add, first_lane, splat, vec
from _hpex_kernels.lib.rows import row_offset
from _hpex_kernels.lib.script import script, smaller


@script
def _offset(batch: i32, row: i64, column: i64, batch_sizes: BatchSizes, layout: Layout) -> i64:
    return row_offset(batch, *batch_sizes, layout[2], layout[3], layout[4]) + row * layout[0] + column * layout[1]


def _times(a: Expr, b: Expr) -> Expr:
    return a * b


class _Term:
    """`apply(values, row, column, count, *place)` puts one term of the epilogue, if it exists, on a vector of sums.

    The place is the term's corner of the task, and the strides of its rows and columns.
    """

    def __init__(self, dtype: Dtype | None, lanes: int, combine: Callable[[Expr, Expr], Expr]):
        elements, exists = Elements(dtype or "float32", lanes), dtype is not None
        self.pointer, self.place = elements.pointer, [elements.pointer, i64, i64]

        @script
        def apply(values: vec, row: i32, column: i32, count: i32, corner: self.pointer, down: i64, across: i64) -> vec:
            if exists:
                if across == 0:
                    return combine(values, splat(first_lane(elements.load(corner + row * down, 1))))
                return combine(values, elements.load(corner + row * down + column, count))
            return values

        self.apply = apply


def _epilogue(outputs: Elements, terms: list[_Term], lanes: int) -> Epilogue:
    context_type = meta.types([outputs.pointer, i64, f32, *(kind for term in terms for kind in term.place)])
    places = [(term, slice(3 + 3 * i, 6 + 3 * i)) for i, term in enumerate(terms)]

    def place_in(context: list[Expr], place: slice) -> list[Expr]:
        return context[place]

    @out_of_line
    @script
    def finish(sums: ~vec, pitch: i32, top: i32, first: i32, rows: i32, columns: i32, context: context_type):
        out, step, scale = context[0], context[1], context[2]
        for i in range(rows):
            for column, count in chunks(columns, lanes):
                values = sums[i * pitch + column // lanes] * scale
                for term, place in meta.each(places):
                    values = term.apply(values, top + i, first + column, count, *place_in(context, place))
                outputs.store(out + (top + i) * step + first + column, values, count)

    return Epilogue(context_type, finish, outputs.item.nbytes)


def gemm(problem: Problem, schedule: CpuSchedule, target: Target):
    lanes, outputs = target.lanes, Elements(problem.output, target.lanes)
    left, right = Operand(problem.a, problem.a_along_depth), Operand(problem.b, problem.b_along_depth)
    a_scales, b_scales = (_Term(dtype, lanes, _times) for dtype in (problem.a_scale, problem.b_scale))
    biases, addends = (_Term(dtype, lanes, add) for dtype in (problem.bias, problem.addend))
    epilogue = _epilogue(outputs, [a_scales, b_scales, biases, addends], lanes)
    product = Product(left, right, schedule.tiling, target, epilogue)
    a_line_axis, b_line_axis = 0 if left.along else 1, 1 if right.along else 0

    @script
    def gemm(
        a: product.left_pointer,
        b: product.right_pointer,
        a_scale: a_scales.pointer,
        b_scale: b_scales.pointer,
        bias: biases.pointer,
        addend: addends.pointer,
        out: outputs.pointer,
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
        task_rows: i64,
        task_columns: i64,
        workers: i64,
    ):
        down, across = ceil_div(rows, task_rows), ceil_div(columns, task_columns)
        for worker in parallel(workers, uneven=schedule.pieces > 1):
            sums, pitch = register_tensor(vec, [schedule.capacity // lanes]), cast(task_columns // lanes, i32)
            task = cast(worker, i64)
            while task < batches * down * across:
                batch = task // (down * across)
                top, first = task % down * task_rows, task // down % across * task_columns
                height, width = (
                    cast(smaller(rows - top, task_rows), i32),
                    cast(smaller(columns - first, task_columns), i32),
                )
                corner = [batch, top, first, batch_sizes[0], batch_sizes[1]]
                a_rows = a + _offset(batch, top, 0, *batch_sizes, *a_layout)
                b_columns = b + _offset(batch, 0, first, *batch_sizes, *b_layout)
                my_out, out_step = out + (batch * rows + top) * columns + first, columns
                my_addend = addend + _offset(*corner, *addend_layout)
                if problem.in_place:
                    my_out, out_step = out + _offset(*corner, *addend_layout), addend_layout[0]
                    my_addend = my_out
                product.multiply(
                    *[sums, pitch, a_rows, a_layout[a_line_axis], NO_PICKS, b_columns, b_layout[b_line_axis]],
                    *[height, width, depth, my_out, out_step, scale],
                    *[a_scale + _offset(*corner, *a_scale_layout), a_scale_layout[0], a_scale_layout[1]],
                    *[b_scale + _offset(*corner, *b_scale_layout), b_scale_layout[0], b_scale_layout[1]],
                    *[bias + _offset(*corner, *bias_layout), bias_layout[0], bias_layout[1]],
                    *[my_addend, addend_layout[0], addend_layout[1]],
                )
                task += workers

    return [gemm]
