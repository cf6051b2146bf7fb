"""The product on sm_90a. A block goes through many tiles, and its consumers finish each in their registers."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, u8, u32
from hidet.lang.cuda import blockIdx, gridDim, syncthreads

from _hpex_kernels.gemm.cuda.order import tile_finder
from _hpex_kernels.gemm.cuda.splits import share_finder
from _hpex_kernels.gemm.cuda.terms import Term, terms_of
from _hpex_kernels.gemm.parameters import BatchSizes, Layout, matrix_offset
from _hpex_kernels.gemm.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.hopper.copies import await_stores, prefetch_map
from _hpex_kernels.lib.cuda.hopper.feeders import feeder
from _hpex_kernels.lib.cuda.hopper.main_loop import MainLoop
from _hpex_kernels.lib.cuda.hopper.products import WARP_ROWS, pinner
from _hpex_kernels.lib.cuda.hopper.roles import Roles, is_elected, proxy_fence, warp_number
from _hpex_kernels.lib.cuda.hopper.tile_writer import TileWriter
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN, WarpTile
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.lib.tiling import CONSUMER_WARPS

_PAIR = 2  # the neighbouring columns that a lane holds


def _term_applier(term: Term, tile: WarpTile) -> Function:
    pin = pinner(tile)

    @script
    def apply_to_pairs(
        sums: tile.type, matrix: term.pointer, top: i32, left: i32, height: i32, width: i32, down: i64, across: i64
    ):
        """Rows past the last take its terms. Columns count from the lane's first, so they are immediate offsets."""
        own, columns_left = matrix + (left + LANE_COLUMN) * across, width - left - LANE_COLUMN
        for pair in unrolled(tile.lane_columns // _PAIR):
            column = tile.past_first_column(_PAIR * pair)
            if across == 0 or column < columns_left:
                for r in unrolled(tile.lane_rows):
                    row = smaller(top + tile.row(r), height - 1)
                    term.apply(~sums[r, _PAIR * pair], own, row, column, down, across, 0, 0, 0)
        pin(sums)  # or the compiler shares the arithmetic between the three cases, and holds a whole tile of terms

    @script
    def apply(sums: tile.type, matrix: term.pointer, top: i32, left: i32, height: i32, width: i32, layout: Layout):
        """Given a stride of 0 as a constant, the compiler loads each term once."""
        if layout[1] == 0:
            apply_to_pairs(sums, matrix, top, left, height, width, layout[0], 0)
        elif layout[0] == 0:
            apply_to_pairs(sums, matrix, top, left, height, width, 0, 1)
        else:
            apply_to_pairs(sums, matrix, top, left, height, width, layout[0], 1)

    return apply


def _partial_writer(tile: WarpTile) -> Function:
    pairs = Elements("float32", _PAIR)

    @script
    def write_partial(matrix: ~f32, sums: tile.type, top: i32, left: i32, height: i32, width: i32):
        """Four lanes fill a sector of 32 bytes, so the sums need not pass through shared memory."""
        for r in unrolled(tile.lane_rows):
            row = top + tile.row(r)
            own, columns_left = matrix + (cast(row, i64) * width + left + LANE_COLUMN), width - left - LANE_COLUMN
            for pair in unrolled(tile.lane_columns // _PAIR):
                column = tile.past_first_column(_PAIR * pair)
                if row < height and column < columns_left:
                    pairs.store(own + column, ~sums[r, _PAIR * pair])

    return write_partial


def product_stage(problem: Problem, tiling: HopperTiling) -> Function:
    loop = MainLoop(Operand(problem.a, along_depth=True), Operand(problem.b, along_depth=True), tiling)
    writer, find_tile = TileWriter(problem.output, loop.sums, tiling), tile_finder(tiling.rows, tiling.columns)
    a_scales, b_scales, biases, addends = terms = terms_of(problem, _PAIR)
    scale_by_a, scale_by_b, add_bias, add_addend = (_term_applier(term, loop.sums) for term in terms)
    find_share, write_partial = share_finder(problem, loop.stage_terms), _partial_writer(loop.sums)
    feed, roles = feeder(loop), Roles(tiling.consumers)

    @script
    def fp8_gemm(
        a: ~u8,
        b: ~u8,
        a_scale: a_scales.pointer,
        b_scale: b_scales.pointer,
        bias: biases.pointer,
        addend: addends.pointer,
        out: ~u8,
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
        attrs.cuda.grid_dim = loop.blocks(
            splits * batches * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
        )
        attrs.cuda.block_dim = roles.threads
        attrs.cuda.min_blocks = tiling.resident
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        a_map, b_map = loop.a.map_of(a, rows, depth, a_layout[0]), loop.b.map_of(b, columns, depth, b_layout[1])
        out_map = writer.map_of(out, rows, columns, columns)
        if THREAD == 0:
            prefetch_map(a_map)
            prefetch_map(b_map)
            prefetch_map(out_map)
            loop.pipe.prepare()
            proxy_fence()
        syncthreads()

        height, width, warp = cast(rows, i32), cast(columns, i32), warp_number()
        tiles = cast(splits * batches, i32) * ceil_div(height, tiling.rows) * ceil_div(width, tiling.columns)
        index, turn = blockIdx.x, u32(0)
        layer, top, left, batch, first, count = 0, 0, 0, 0, 0, 0
        if warp < CONSUMER_WARPS:
            roles.become_producer()
            if warp == 0 and is_elected():
                while index < tiles:
                    find_tile(~layer, ~top, ~left, index, height, width)
                    find_share(~batch, ~first, ~count, layer, batches, depth, splits)
                    a_distance = matrix_offset(batch, batch_sizes, a_layout)
                    b_distance = matrix_offset(batch, batch_sizes, b_layout)
                    turn = feed(turn, first, count, a_map, a_distance, top, b_map, b_distance, left)
                    index += gridDim.x
        else:
            roles.become_consumer()
            sums, warp = register_tensor(f32, loop.sums.shape), warp - CONSUMER_WARPS
            while index < tiles:
                find_tile(~layer, ~top, ~left, index, height, width)
                find_share(~batch, ~first, ~count, layer, batches, depth, splits)
                turn = loop.multiply(sums, turn, count, warp)
                own_top, start = top + warp * WARP_ROWS, layer * rows * columns
                if problem.split:
                    write_partial(partials + start, sums, own_top, left, height, width)
                else:
                    my_a_scale = a_scale + matrix_offset(layer, batch_sizes, a_scale_layout)
                    my_b_scale = b_scale + matrix_offset(layer, batch_sizes, b_scale_layout)
                    my_bias = bias + matrix_offset(layer, batch_sizes, bias_layout)
                    my_addend = addend + matrix_offset(layer, batch_sizes, addend_layout)
                    if scale != 1.0:
                        loop.sums.scale(sums, scale)
                    scale_by_a(sums, my_a_scale, own_top, left, height, width, *a_scale_layout)
                    scale_by_b(sums, my_b_scale, own_top, left, height, width, *b_scale_layout)
                    add_bias(sums, my_bias, own_top, left, height, width, *bias_layout)
                    add_addend(sums, my_addend, own_top, left, height, width, *addend_layout)
                    writer.write(out_map, start * ITEM_BYTES[problem.output], top, left, sums, warp)
                index += gridDim.x
            await_stores()

    return fp8_gemm
