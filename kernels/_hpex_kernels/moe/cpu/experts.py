"""One task of an expert's products."""

from hidet.ir.func import Function
from hidet.lang import cast, i32, i64

from _hpex_kernels.kernel import Dtype, Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.loops import chunks
from _hpex_kernels.lib.cpu.matmul.operands import Operand
from _hpex_kernels.lib.cpu.matmul.product import Product
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.lib.table import pointer_to
from _hpex_kernels.moe.cpu.projections import gates_of, ups_of
from _hpex_kernels.moe.cpu.routing import COUNT
from _hpex_kernels.moe.cpu_schedule import STRIP_FIELDS, CpuSchedule
from _hpex_kernels.moe.maths import Gate
from _hpex_kernels.moe.problem import Problem

TASKS_A_WORKER = 4  # at least, so that experts of different sizes even out


def vector_gate(problem: Problem) -> Gate:
    return Gate(problem.activation, vec, exponential(EXACT_DEGREE["float32"]))


def block_storer(dtype: Dtype, lanes: int) -> Function:
    elements = Elements(dtype, lanes)

    @script
    def store_block(target: elements.pointer, stride: i64, sums: ~vec, pitch: i32, rows: i32, columns: i32):
        for i in range(rows):
            for column, count in chunks(columns, lanes):
                elements.store(target + i * stride + column, sums[i * pitch + column // lanes], count)

    return store_block


class Experts:
    """`matrix(address, stride, first)` finds an expert's weights for the outputs from `first` on.

    `task_columns(strips, count, columns, workers)` is the width of every strip's tasks.
    """

    def __init__(self, dtype: Dtype, permuted: bool, schedule: CpuSchedule, target: Target):
        self.elements = Elements(dtype, target.lanes)
        self.product = product = Product(Operand(dtype, True), Operand(dtype, permuted), schedule.tiling, target)
        pointer = self.elements.pointer

        @script
        def matrix(address: i64, stride: i64, first: i64) -> pointer:
            return cast(pointer_to(address), pointer) + (first * stride if permuted else first)

        @script
        def task_columns(strips: ~i32, count: i32, columns: i64, workers: i64) -> i32:
            longest = 1
            for strip in range(count):
                longest = larger(longest, strips[strip * STRIP_FIELDS + COUNT])
            wanted = ceil_div(TASKS_A_WORKER * workers, larger(count, i32(1))) if workers > 1 else i64(1)
            return product.task_columns(longest, columns, wanted)

        self.matrix, self.task_columns = matrix, task_columns


class Gating(Experts):
    """`project(sums, more, pitch, ...)` fills two blocks with the projections for `columns` gated values from `first`.

    `pick(pair, sums, more, pitch, row, j)` then gives a row's vector j of gates, and of ups.
    """

    def __init__(self, problem: Problem, schedule: CpuSchedule, target: Target):
        super().__init__(problem.dtype, problem.permuted, schedule, target)
        lanes, pointer, multiply = target.lanes, self.elements.pointer, self.product.multiply

        @script
        def project(
            sums: ~vec,
            more: ~vec,
            pitch: i32,
            x: pointer,
            x_stride: i64,
            picks: ~i32,
            gate_address: i64,
            up_address: i64,
            stride: i64,
            up_offset: i64,
            first: i64,
            rows: i32,
            columns: i32,
            hidden: i64,
        ):
            left = [pitch, x, x_stride, picks]
            if problem.interleaved:  # the second block goes on where the first ends
                taken = smaller(2 * columns, pitch * lanes)
                multiply(sums, *left, self.matrix(gate_address, stride, 2 * first), stride, rows, taken, hidden)
                if taken < 2 * columns:
                    rest = self.matrix(gate_address, stride, 2 * first + taken)
                    multiply(more, *left, rest, stride, rows, 2 * columns - taken, hidden)
            else:
                multiply(sums, *left, self.matrix(gate_address, stride, first), stride, rows, columns, hidden)
                multiply(more, *left, self.matrix(up_address, stride, first) + up_offset, stride, rows, columns, hidden)

        @script
        def pick(pair: ~vec, sums: ~vec, more: ~vec, pitch: i32, row: i32, j: i32):
            if problem.interleaved:
                both = (sums + 2 * j if 2 * j < pitch else more + (2 * j - pitch)) + row * pitch
                pair[0], pair[1] = gates_of(both[0], both[1]), ups_of(both[0], both[1])
            else:
                pair[0], pair[1] = sums[row * pitch + j], more[row * pitch + j]

        self.project, self.pick = project, pick
