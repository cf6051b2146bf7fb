"""One task of an expert's products."""

from hidet.lang import cast, i32, i64, register_tensor

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.exp import EXACT_DEGREE, exponential
from _hpex_kernels.lib.cpu.matmul.operands import Operand
from _hpex_kernels.lib.cpu.matmul.product import Product
from _hpex_kernels.lib.cpu.vector import vec
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.table import pointer_to
from _hpex_kernels.moe.cpu_schedule import CpuSchedule
from _hpex_kernels.moe.maths import gate_function
from _hpex_kernels.moe.problem import Problem


class Experts:
    """`matrix(address, stride, first)` finds an expert's weights for the outputs from `first` on.

    `gate(sums, pitch, x, x_stride, picks, gate, gate_stride, up, up_stride, rows, columns, hidden)` is as
    `Product.multiply`, but leaves the gated values.
    """

    def __init__(self, problem: Problem, schedule: CpuSchedule, target: Target):
        lanes, self.elements = target.lanes, Elements(problem.dtype, target.lanes)
        left, right = Operand(problem.dtype, True), Operand(problem.dtype, problem.permuted)
        self.product = product = Product(left, right, schedule.tiling, target)
        pointer, exp = self.elements.pointer, exponential(EXACT_DEGREE["float32"])
        gated = gate_function(problem.activation, vec, exp)

        @script
        def matrix(address: i64, stride: i64, first: i64) -> pointer:
            return cast(pointer_to(address), pointer) + (first * stride if problem.permuted else first)

        @script
        def gate_rows(
            sums: ~vec,
            pitch: i32,
            x: pointer,
            x_stride: i64,
            picks: ~i32,
            gate: pointer,
            gate_stride: i64,
            up: pointer,
            up_stride: i64,
            rows: i32,
            columns: i32,
            hidden: i64,
        ):
            ups = register_tensor(vec, [product.size])
            product.multiply(sums, pitch, x, x_stride, picks, gate, gate_stride, rows, columns, hidden)
            product.multiply(ups, pitch, x, x_stride, picks, up, up_stride, rows, columns, hidden)
            for i in range(rows):
                for j in range(ceil_div(columns, lanes)):
                    sums[i * pitch + j] = gated(sums[i * pitch + j], ups[i * pitch + j])

        self.matrix, self.gate = matrix, gate_rows
