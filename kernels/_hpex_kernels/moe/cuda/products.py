"""The grouped products. A block takes one tile of one expert's slots, and finishes it in pieces of 16 bytes."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.main_loop import MainLoop
from _hpex_kernels.lib.cuda.maths import fast_exp, precise_exp
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.lib.table import Table
from _hpex_kernels.lib.tiling import Tiling
from _hpex_kernels.moe.cuda.routing import part_of_routes, tile_finder
from _hpex_kernels.moe.cuda_schedule import CudaSchedule, most_tiles
from _hpex_kernels.moe.maths import gate_function
from _hpex_kernels.moe.problem import Problem


class _Product:
    def __init__(self, problem: Problem, tiling: Tiling, target: Target, matrices: int, gathers: bool):
        self.lanes, self._permuted = access_lanes(problem.dtype) if problem.aligned else 1, problem.permuted
        self.values = Elements(problem.dtype, self.lanes)
        operands = (Operand(problem.dtype, along_depth, problem.aligned) for along_depth in (True, problem.permuted))
        self.loop = MainLoop(*operands, tiling, target, matrices, gathers)
        self.read_sums = self.loop.reader(self.lanes)

    def columns_from(self, left: Expr, address: Expr, stride: Expr) -> Expr:
        # Not `pointer_to`: NVRTC never finishes a program in which such a pointer feeds the pipeline.
        return cast(address, self.values.pointer) + (left * stride if self._permuted else left)


class Gating(_Product):
    """`multiply` leaves a tile of both products in shared memory, from which `read(values, row, column)` gates some."""

    def __init__(self, problem: Problem, schedule: CudaSchedule, target: Target, gathers: bool):
        super().__init__(problem, schedule.gating, target, 2, gathers)
        gated = gate_function(problem.activation, f32, precise_exp if problem.dtype == "float32" else fast_exp)

        @script
        def multiply(
            x: self.values.pointer,
            x_stride: i64,
            rows: i32,
            sources: ~i32,
            gate_address: i64,
            up_address: i64,
            gate_stride: i64,
            up_offset: i64,
            left: i32,
            inner: i64,
            hidden: i64,
        ):
            gate = self.columns_from(left, gate_address, gate_stride)
            up = self.columns_from(left, up_address, gate_stride) + up_offset
            self.loop.run(x, x_stride, rows, sources, gate, up, gate_stride, cast(inner, i32) - left, cast(hidden, i32))

        @script
        def read(values: ~f32, row: i32, column: i32):
            ups = register_tensor(f32, [self.lanes])
            self.read_sums(values, 0, row, column)
            self.read_sums(ups, 1, row, column)
            for i in unrolled(self.lanes):
                values[i] = gated(values[i], ups[i])

        self.multiply, self.read = multiply, read


def gating_stage(problem: Problem, schedule: CudaSchedule, target: Target) -> Function:
    tiling, product = schedule.gating, Gating(problem, schedule, target, gathers=True)
    find_tile, lanes, pointer = tile_finder(tiling.rows, tiling.columns), product.lanes, product.values.pointer

    @script
    def project_up(
        table: Table(problem.table_words),
        x: pointer,
        routes: ~i32,
        gated: pointer,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
        inner: i64,
        x_stride: i64,
        gate_stride: i64,
        up_offset: i64,
    ):
        attrs.cuda.grid_dim = most_tiles(tiling.rows, tokens * top_k, experts, smaller) * ceil_div(
            inner, tiling.columns
        )
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes(2)
        tile, values = register_tensor(i32, [4]), register_tensor(f32, [lanes])
        find_tile(tile, routes, blockIdx.x, inner)
        expert, top, rows, left = tile[0], tile[1], tile[2], tile[3]
        if rows > 0:
            sources = part_of_routes("sources", tiling.rows, routes, tokens * top_k, experts) + top
            gate, up = table[expert], table[cast(experts, i32) + expert]
            product.multiply(x, x_stride, rows, sources, gate, up, gate_stride, up_offset, left, inner, hidden)
            for row, piece in product.loop.pieces(lanes):
                if row < tiling.rows and row < rows and left + piece * lanes < inner:
                    product.read(values, row, piece * lanes)
                    product.values.store(gated + (top + row) * inner + (left + piece * lanes), values)

    return project_up


def down_stage(problem: Problem, schedule: CudaSchedule, target: Target) -> Function:
    tiling, product = schedule.down, _Product(problem, schedule.down, target, 1, gathers=False)
    find_tile, lanes, pointer = tile_finder(tiling.rows, tiling.columns), product.lanes, product.values.pointer

    @script
    def project_down(
        table: Table(problem.table_words),
        routes: ~i32,
        gated: pointer,
        products: pointer,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
        inner: i64,
        down_stride: i64,
    ):
        attrs.cuda.grid_dim = most_tiles(tiling.rows, tokens * top_k, experts, smaller) * ceil_div(
            hidden, tiling.columns
        )
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        tile, values = register_tensor(i32, [4]), register_tensor(f32, [lanes])
        find_tile(tile, routes, blockIdx.x, hidden)
        expert, top, rows, left = tile[0], tile[1], tile[2], tile[3]
        if rows > 0:
            down = product.columns_from(left, table[2 * cast(experts, i32) + expert], down_stride)
            columns = cast(hidden, i32) - left
            product.loop.run(
                gated + top * inner, inner, rows, routes, down, down, down_stride, columns, cast(inner, i32)
            )
            for row, piece in product.loop.pieces(lanes):
                if row < tiling.rows and row < rows and piece * lanes < columns:
                    product.read_sums(values, 0, row, piece * lanes)
                    product.values.store(products + (top + row) * hidden + (left + piece * lanes), values)

    return project_down
