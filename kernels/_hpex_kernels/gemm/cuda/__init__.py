"""The product on CUDA. A block takes one tile of one layer, and finishes it in pieces of 16 bytes of output."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, u8
from hidet.lang.cuda import blockIdx

from _hpex_kernels.gemm.cuda import hopper
from _hpex_kernels.gemm.cuda.order import tile_finder
from _hpex_kernels.gemm.cuda.splits import share_finder, summing_stage
from _hpex_kernels.gemm.cuda.terms import terms_of
from _hpex_kernels.gemm.parameters import BatchSizes, Layout, matrix_offset
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.main_loop import MainLoop
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import Tiling


def gemm(problem: Problem, tiling: Tiling | HopperTiling, target: Target):
    if isinstance(tiling, HopperTiling):
        product = hopper.product_stage(problem, tiling)
    else:
        product = _product_stage(problem, tiling, target)
    return [product, summing_stage(problem)] if problem.split else [product]


def _product_stage(problem: Problem, tiling: Tiling, target: Target) -> Function:
    loop = MainLoop(
        Operand(problem.a, problem.a_along_depth), Operand(problem.b, problem.b_along_depth), tiling, target
    )
    lanes = access_lanes(problem.output) if problem.aligned else 1
    floats, outputs, read_sums = Elements("float32", lanes), Elements(problem.output, lanes), loop.reader(lanes)
    stage_terms = tiling.depth_bytes // ITEM_BYTES[problem.a]
    find_tile, find_share = tile_finder(tiling.rows, tiling.columns), share_finder(problem, stage_terms)
    a_scales, b_scales, biases, addends = terms_of(problem, lanes)
    operand_pointer = ~u8 if problem.is_fp8 else Elements(problem.a, 1).pointer

    @script
    def gemm(
        a: operand_pointer,
        b: operand_pointer,
        a_scale: a_scales.pointer,
        b_scale: b_scales.pointer,
        bias: biases.pointer,
        addend: addends.pointer,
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
        splits: i64,
    ):
        attrs.cuda.grid_dim = splits * batches * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
        attrs.cuda.block_dim = tiling.threads
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        height, width = cast(rows, i32), cast(columns, i32)
        layer, top, left, batch, first, count = 0, 0, 0, 0, 0, 0
        find_tile(~layer, ~top, ~left, blockIdx.x, height, width)
        find_share(~batch, ~first, ~count, layer, batches, depth, splits)

        a_tile = a + matrix_offset(batch, batch_sizes, a_layout) + top * a_layout[0] + first * a_layout[1]
        b_tile = b + matrix_offset(batch, batch_sizes, b_layout) + first * b_layout[0] + left * b_layout[1]
        a_pitch = a_layout[0] if problem.a_along_depth else a_layout[1]
        b_pitch = b_layout[1] if problem.b_along_depth else b_layout[0]
        no_ids = cast(a, ~i32)
        loop.run(a_tile, a_pitch, height - top, no_ids, b_tile, b_tile, b_pitch, width - left, count)

        my_a_scale = a_scale + matrix_offset(batch, batch_sizes, a_scale_layout)
        my_b_scale = b_scale + matrix_offset(batch, batch_sizes, b_scale_layout)
        my_bias = bias + matrix_offset(batch, batch_sizes, bias_layout)
        my_addend = (out if problem.in_place else addend) + matrix_offset(batch, batch_sizes, addend_layout)
        for tile_row, piece in loop.pieces(lanes):
            row, column = top + tile_row, left + piece * lanes
            if tile_row < tiling.rows and row < height and column < width:
                values, place = register_tensor(f32, [lanes]), (layer * rows + row) * columns + column
                read_sums(values, 0, tile_row, piece * lanes)
                if problem.split:
                    floats.store(partials + place, values)
                else:
                    for i in unrolled(lanes):
                        values[i] *= scale
                    a_scales.apply(values, my_a_scale, row, column, *a_scale_layout)
                    b_scales.apply(values, my_b_scale, row, column, *b_scale_layout)
                    biases.apply(values, my_bias, row, column, *bias_layout)
                    addends.apply(values, my_addend, row, column, *addend_layout)
                    if problem.in_place:
                        outputs.store(my_addend + row * addend_layout[0] + column, values)
                    else:
                        outputs.store(out + place, values)

    return gemm
