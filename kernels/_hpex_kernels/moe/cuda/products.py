"""The grouped products. A block takes one tile of one expert's slots, and finishes it in pieces of 16 bytes."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.main_loop import MainLoop
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.lib.table import Table
from _hpex_kernels.lib.tiling import Tiling
from _hpex_kernels.moe.cuda.projections import Projections, lanes_for, scalar_gate
from _hpex_kernels.moe.cuda.routing import part_of_routes, tile_finder
from _hpex_kernels.moe.cuda_schedule import CudaSchedule, most_tiles
from _hpex_kernels.moe.optional import is_given
from _hpex_kernels.moe.problem import Problem


def most_blocks(tiling: Tiling, pairs: Expr, experts: Expr, width: Expr) -> Expr:
    return most_tiles(tiling.rows, pairs, experts, smaller) * ceil_div(width, tiling.columns)


class Product:
    """`add_row(values, source)` adds one piece from memory to a thread's sums."""

    def __init__(self, problem: Problem, tiling: Tiling, target: Target, matrices: int = 1, gathers: bool = False):
        self.lanes, self._permuted = lanes_for(problem), problem.permuted
        self.values = Elements(problem.dtype, self.lanes)
        operands = (Operand(problem.dtype, along_depth, problem.aligned) for along_depth in (True, problem.permuted))
        self.loop = MainLoop(*operands, tiling, target, matrices, gathers)
        self.read_sums = self.loop.reader(self.lanes)

        @script
        def add_row(values: ~f32, source: self.values.pointer):
            more = register_tensor(f32, [self.lanes])
            self.values.load(more, source)
            for i in unrolled(self.lanes):
                values[i] += more[i]

        self.add_row = add_row

    def columns_from(self, left: Expr, address: Expr, stride: Expr) -> Expr:
        # Not `pointer_to`: NVRTC never finishes a program in which such a pointer feeds the pipeline.
        return cast(address, self.values.pointer) + (left * stride if self._permuted else left)


class Gating(Product):
    """`multiply` leaves a tile of both projections in shared memory, and `read(both, row, column)` gives two pieces.

    `gate(values, both, alpha, limit)` makes one piece of them. Alternating outputs are one tile of twice the width.
    """

    def __init__(self, problem: Problem, schedule: CudaSchedule, target: Target, gathers: bool):
        spread = 2 if problem.interleaved else 1
        tiling = schedule.gating._replace(columns=spread * schedule.gated_columns)
        super().__init__(problem, tiling, target, 2 // spread, gathers)
        self.projections, gated = Projections(problem), scalar_gate(problem).value
        self.pieces = lambda: self.loop.pieces(spread * self.lanes)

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
            gate = self.columns_from(spread * left, gate_address, gate_stride)
            up, columns = self.columns_from(left, up_address, gate_stride) + up_offset, cast(inner, i32) - left
            self.loop.run(x, x_stride, rows, sources, gate, up, gate_stride, spread * columns, cast(hidden, i32))

        @script
        def read(both: ~f32, row: i32, column: i32):
            self.read_sums(both, 0, row, spread * column)
            if problem.interleaved:
                self.read_sums(both + self.lanes, 0, row, 2 * column + self.lanes)
            else:
                self.read_sums(both + self.lanes, 1, row, column)

        @script
        def gate(values: ~f32, both: ~f32, alpha: f32, limit: f32):
            for i in unrolled(self.lanes):
                values[i] = gated(both[self.projections.gate_at(i)], both[self.projections.up_at(i)], alpha, limit)

        self.multiply, self.read, self.gate = multiply, read, gate


def gating_stage(problem: Problem, schedule: CudaSchedule, target: Target) -> Function:
    tiling, product = schedule.gating, Gating(problem, schedule, target, gathers=True)
    find_tile, lanes, pointer = tile_finder(tiling.rows, tiling.columns), product.lanes, product.values.pointer

    @script
    def project_up(
        table: Table(problem.table_words),
        x: pointer,
        gating_bias: pointer,
        projections: pointer,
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
        alpha: f32,
        limit: f32,
    ):
        attrs.cuda.grid_dim = most_blocks(tiling, tokens * top_k, experts, inner)
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes(2)
        tile, values = register_tensor(i32, [4]), register_tensor(f32, [lanes])
        find_tile(tile, routes, blockIdx.x, inner)
        expert, top, rows, left = tile[0], tile[1], tile[2], tile[3]
        if rows > 0:
            sources = part_of_routes("sources", tiling.rows, routes, tokens * top_k, experts) + top
            gate, up = table[expert], table[cast(experts, i32) + expert]
            product.multiply(x, x_stride, rows, sources, gate, up, gate_stride, up_offset, left, inner, hidden)
            order = part_of_routes("order", tiling.rows, routes, tokens * top_k, experts) + top
            both, bias = register_tensor(f32, [2 * lanes]), register_tensor(f32, [2 * lanes])
            for row, piece in product.pieces():
                column = left + piece * lanes
                if row < tiling.rows and row < rows and column < inner:
                    product.read(both, row, piece * lanes)
                    if problem.biased:
                        if is_given(gating_bias):
                            product.projections.load(bias, gating_bias + expert * (2 * inner), column, inner)
                            for i in unrolled(2 * lanes):
                                both[i] += bias[i]
                    if problem.keeps_projections:
                        product.projections.store(both, projections + order[row] * (2 * inner), column, inner)
                    product.gate(values, both, alpha, limit)
                    product.values.store(gated + (top + row) * inner + column, values)

    return project_up


def down_stage(problem: Problem, schedule: CudaSchedule, target: Target) -> Function:
    tiling, product = schedule.down, Product(problem, schedule.down, target)
    find_tile, lanes, pointer = tile_finder(tiling.rows, tiling.columns), product.lanes, product.values.pointer

    @script
    def project_down(
        table: Table(problem.table_words),
        down_bias: pointer,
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
        attrs.cuda.grid_dim = most_blocks(tiling, tokens * top_k, experts, hidden)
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
                    if problem.biased:
                        if is_given(down_bias):
                            product.add_row(values, down_bias + expert * hidden + (left + piece * lanes))
                    product.values.store(products + (top + row) * hidden + (left + piece * lanes), values)

    return project_down
