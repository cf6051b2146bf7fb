"""The gradients of one kind of matrix. A block takes a tile of one expert's, and sums over all of its slots."""

from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, spatial
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.main_loop import MainLoop
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.table import Table
from _hpex_kernels.lib.tiling import Tiling
from _hpex_kernels.moe.cuda.projections import lanes_for
from _hpex_kernels.moe.problem import MatrixProblem


def matrix_gradient(problem: MatrixProblem, tiling: Tiling, target: Target):
    lanes, by_slot = lanes_for(problem), Operand(problem.dtype, False, problem.aligned)
    items, loop = Elements(problem.dtype, lanes), MainLoop(by_slot, by_slot, tiling, target)
    read_sums = loop.reader(lanes)

    @script
    def sum_outer_products(
        table: Table(problem.table_words),
        left: items.pointer,
        right: items.pointer,
        ends: ~i32,
        count: i64,
        height: i64,
        width: i64,
        left_stride: i64,
        right_stride: i64,
    ):
        attrs.cuda.grid_dim = count * ceil_div(height, tiling.rows) * ceil_div(width, tiling.columns)
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        entries, all_rows, all_columns = cast(count, i32), cast(height, i32), cast(width, i32)
        tiles = spatial(entries, ceil_div(all_rows, tiling.rows), ceil_div(all_columns, tiling.columns))
        for entry, down, across in tiles.on(blockIdx.x):
            expert, top, first = table[entry], down * tiling.rows, across * tiling.columns
            start, rows, columns = ends[expert - 1] if expert > 0 else 0, all_rows - top, all_columns - first
            a, b = left + start * left_stride + top, right + start * right_stride + first
            loop.run(a, left_stride, rows, ends, b, b, right_stride, columns, ends[expert] - start)
            # Not `pointer_to`, with which NVRTC never finishes some of the tilings.
            result, values = cast(table[entries + entry], items.pointer), register_tensor(f32, [lanes])
            for row, piece in loop.pieces(lanes):
                if row < tiling.rows and row < rows and piece * lanes < columns:
                    read_sums(values, 0, row, piece * lanes)
                    items.store(result + (top + row) * width + (first + piece * lanes), values)

    return [sum_outer_products]
