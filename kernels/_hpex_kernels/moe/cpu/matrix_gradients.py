"""The gradients of one kind of matrix. A task is a block of one expert's, and sums over all of its slots."""

from hidet.lang import cast, i32, i64, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.cpu.matmul.operands import Operand
from _hpex_kernels.lib.cpu.matmul.product import Product
from _hpex_kernels.lib.cpu.matmul.staging import NO_PICKS
from _hpex_kernels.lib.cpu.vector import splat, vec
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.lib.table import Table, pointer_to
from _hpex_kernels.moe.cpu.experts import TASKS_A_WORKER, block_storer
from _hpex_kernels.moe.cpu_schedule import CpuSchedule
from _hpex_kernels.moe.problem import MatrixProblem


def matrix_gradient(problem: MatrixProblem, schedule: CpuSchedule, target: Target):
    lanes, by_slot = target.lanes, Operand(problem.dtype, False)
    product, pointer = Product(by_slot, by_slot, schedule.tiling, target), Elements(problem.dtype, lanes).pointer
    store_block = block_storer(problem.dtype, lanes)

    @script
    def moe_matrix_gradient(
        table: Table(problem.table_words),
        left: pointer,
        right: pointer,
        ends: ~i32,
        count: i64,
        height: i64,
        width: i64,
        left_stride: i64,
        right_stride: i64,
        workers: i64,
    ):
        task_rows = product.task_rows(height, ceil_div(TASKS_A_WORKER * workers, count) if workers > 1 else i64(1))
        task_columns = product.task_columns(task_rows, width, 1)
        down, across, pitch = ceil_div(height, task_rows), ceil_div(width, task_columns), task_columns // lanes
        for task in parallel(count * down * across, uneven=True):
            entry, top, first = task // (down * across), task // across % down * task_rows, task % across * task_columns
            rows, columns = smaller(height - top, cast(task_rows, i64)), smaller(width - first, cast(task_columns, i64))
            expert, sums = table[entry], register_tensor(vec, [product.size])
            start = ends[expert - 1] if expert > 0 else 0
            if start < ends[expert]:
                a, b = left + start * left_stride + top, right + start * right_stride + first
                slots = ends[expert] - start
                product.multiply(sums, pitch, a, left_stride, NO_PICKS, b, right_stride, rows, columns, slots)
            else:
                for i in range(rows * pitch):
                    sums[i] = splat(0.0)
            result = cast(pointer_to(table[count + entry]), pointer)
            store_block(result + top * width + first, width, sums, pitch, rows, columns)

    return [moe_matrix_gradient]
