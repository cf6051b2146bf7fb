"""The product on CUDA. A block takes one tile of one matrix, and finishes it in pieces of 16 bytes of output."""

from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, u8
from hidet.lang.cuda import blockIdx

from _hpex_kernels.gemm.cuda import hopper
from _hpex_kernels.gemm.cuda.order import tile_finder
from _hpex_kernels.gemm.cuda.terms import terms_of
from _hpex_kernels.gemm.parameters import BatchSizes, Layout, matrix_offset
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.main_loop import MainLoop
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import Tiling


def gemm(problem: Problem, tiling: Tiling | HopperTiling, target: Target):
    if isinstance(tiling, HopperTiling):
        return hopper.gemm(problem, tiling)
    loop = MainLoop(
        Operand(problem.a, problem.a_along_depth), Operand(problem.b, problem.b_along_depth), tiling, target
    )
    lanes = access_lanes(problem.output) if problem.aligned else 1
    outputs, read_sums = Elements(problem.output, lanes), loop.reader(lanes)
    find_tile = tile_finder(tiling.rows, tiling.columns)
    a_scales, b_scales, biases, addends = terms_of(problem, lanes)

    @script
    def fp8_gemm(
        a: ~u8,
        b: ~u8,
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
        workers: i64,
    ):
        attrs.cuda.grid_dim = batches * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        height, width = cast(rows, i32), cast(columns, i32)
        batch, top, left = 0, 0, 0
        find_tile(~batch, ~top, ~left, blockIdx.x, height, width)

        a_tile = a + matrix_offset(batch, batch_sizes, a_layout) + top * a_layout[0]
        b_tile = b + matrix_offset(batch, batch_sizes, b_layout) + left * b_layout[1]
        a_pitch = a_layout[0] if problem.a_along_depth else a_layout[1]
        b_pitch = b_layout[1] if problem.b_along_depth else b_layout[0]
        no_ids = cast(a, ~i32)
        loop.run(a_tile, a_pitch, height - top, no_ids, b_tile, b_tile, b_pitch, width - left, cast(depth, i32))

        my_a_scale = a_scale + matrix_offset(batch, batch_sizes, a_scale_layout)
        my_b_scale = b_scale + matrix_offset(batch, batch_sizes, b_scale_layout)
        my_bias = bias + matrix_offset(batch, batch_sizes, bias_layout)
        my_addend = addend + matrix_offset(batch, batch_sizes, addend_layout)
        for tile_row, piece in loop.pieces(lanes):
            row, column = top + tile_row, left + piece * lanes
            if tile_row < tiling.rows and row < height and column < width:
                values = register_tensor(f32, [lanes])
                read_sums(values, 0, tile_row, piece * lanes)
                for i in unrolled(lanes):
                    values[i] *= scale
                a_scales.apply(values, my_a_scale, row, column, *a_scale_layout)
                b_scales.apply(values, my_b_scale, row, column, *b_scale_layout)
                biases.apply(values, my_bias, row, column, *bias_layout)
                addends.apply(values, my_addend, row, column, *addend_layout)
                outputs.store(out + (batch * rows + row) * columns + column, values)

    return [fp8_gemm]
