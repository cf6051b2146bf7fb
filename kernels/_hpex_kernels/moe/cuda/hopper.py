"""The grouped products on sm_90a. A block goes through many tiles, and its consumers finish each in their registers."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, boolean, cast, f32, i32, i64, register_tensor, u8, u16, u32
from hidet.lang.cuda import blockIdx, gridDim, syncthreads

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.hopper.copies import await_stores, prefetch_map
from _hpex_kernels.lib.cuda.hopper.feeders import GATHERING_WRITERS, feeder, gathering_feeder
from _hpex_kernels.lib.cuda.hopper.main_loop import MainLoop
from _hpex_kernels.lib.cuda.hopper.products import WARP_ROWS
from _hpex_kernels.lib.cuda.hopper.roles import Roles, is_elected, proxy_fence, warp_number
from _hpex_kernels.lib.cuda.hopper.tile_writer import TileWriter
from _hpex_kernels.lib.cuda.maths import fast_divide, fast_exp
from _hpex_kernels.lib.cuda.operand import Operand
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.cuda.warp_tile import WarpTile
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.lib.table import Table
from _hpex_kernels.lib.tiling import CONSUMER_WARPS
from _hpex_kernels.moe.cuda.routing import part_of_routes, tile_finder
from _hpex_kernels.moe.cuda_schedule import most_tiles
from _hpex_kernels.moe.hopper_schedule import HopperSchedule
from _hpex_kernels.moe.maths import Gate
from _hpex_kernels.moe.problem import Problem

_ITEM_BYTES = 2
_GATHERING_REGISTERS = {2: (88, 208)}  # by the number of consumers: the producer holds its rows' addresses


class _Tiles:
    """`while take(tile, ~index, routes, count, width)` gives a block each of its tiles, as `tile_finder` describes it.

    The next expert's slots follow a tile's, and must stay out of its copies. So a map of slots is just one tile tall,
    and `window` moves it until it ends where the tile's slots do.
    """

    def __init__(self, rows: int, columns: int):
        self._rows, self._columns, find_tile = rows, columns, tile_finder(rows, columns)

        @script
        def take(tile: ~i32, index: ~i32, routes: ~i32, count: i32, width: i64) -> boolean:
            if index[0] >= count:
                return False
            find_tile(tile, routes, index[0], width)
            index[0] += gridDim.x
            return tile[2] > 0  # the spare tiles come last

        self.take = take

    def count(self, pairs: Expr, experts: Expr, width: Expr) -> Expr:
        return most_tiles(self._rows, pairs, experts, smaller) * ceil_div(width, self._columns)

    def window(self, tile: Expr, width: Expr) -> list[Expr]:
        """The map's distance, and the row of it at which the tile starts."""
        top = self._rows - smaller(tile[2], i32(self._rows))
        return [(tile[1] - top) * width * _ITEM_BYTES, top]


def _operands(problem: Problem) -> list[Operand]:
    return [Operand(problem.dtype, along_depth) for along_depth in (True, problem.permuted)]


def gating_stage(problem: Problem, schedule: HopperSchedule) -> Function:
    tiling, result = schedule.tiling, WarpTile(WARP_ROWS, schedule.columns // 2)
    loop = MainLoop(*_operands(problem), tiling, GATHERING_WRITERS, b_parts=2)
    feed, writer = gathering_feeder(loop), TileWriter(problem.dtype, result, tiling)
    tiles, gate = _Tiles(tiling.rows, result.columns), Gate(problem.activation, f32, fast_exp, fast_divide)
    roles = Roles(tiling.consumers, _GATHERING_REGISTERS.get(tiling.consumers))

    @script
    def project_up(
        table: Table(problem.table_words),
        x: ~u16,
        routes: ~i32,
        gated: ~u8,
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
        attrs.cuda.grid_dim = loop.blocks(tiles.count(tokens * top_k, experts, inner))
        attrs.cuda.block_dim = roles.threads
        attrs.cuda.min_blocks = tiling.resident
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        weights_map = loop.b.map_of(routes, inner, hidden, gate_stride)  # any aligned address will do as an anchor
        gated_map = writer.map_of(gated, tiling.rows, inner, inner)
        if THREAD == 0:
            prefetch_map(weights_map)
            prefetch_map(gated_map)
            loop.pipe.prepare()
            proxy_fence()
        syncthreads()

        count, warp = cast(tiles.count(tokens * top_k, experts, inner), i32), warp_number()
        tile, index, turn = register_tensor(i32, [4]), blockIdx.x, u32(0)
        if warp < CONSUMER_WARPS:
            roles.become_producer()
            sources = part_of_routes("sources", tiling.rows, routes, tokens * top_k, experts)
            leads = warp == 0 and is_elected()
            while tiles.take(tile, ~index, routes, count, inner):
                expert, ids, rows, left = tile[0], sources + tile[1], tile[2], tile[3]
                to_gate = table[expert] - cast(routes, i64)
                to_up = table[cast(experts, i32) + expert] + up_offset * _ITEM_BYTES - cast(routes, i64)
                turn = feed(turn, hidden, x, x_stride, ids, rows, weights_map, to_gate, to_up, left, leads)
        else:
            roles.become_consumer()
            sums, values = register_tensor(f32, loop.sums.shape), register_tensor(f32, result.shape)
            while tiles.take(tile, ~index, routes, count, inner):
                turn = loop.multiply(sums, turn, hidden, warp - CONSUMER_WARPS)
                for r, c in result.registers():
                    values[r, c] = gate.value(sums[r, c], sums[r, result.lane_columns + c], alpha, limit)
                writer.write(gated_map, *tiles.window(tile, inner), tile[3], values, warp - CONSUMER_WARPS)
            await_stores()

    return project_up


def down_stage(problem: Problem, schedule: HopperSchedule) -> Function:
    tiling = schedule.tiling
    loop, tiles = MainLoop(*_operands(problem), tiling), _Tiles(tiling.rows, tiling.columns)
    feed, writer, roles = feeder(loop), TileWriter(problem.dtype, loop.sums, tiling), Roles(tiling.consumers)

    @script
    def project_down(
        table: Table(problem.table_words),
        routes: ~i32,
        gated: ~u8,
        products: ~u8,
        tokens: i64,
        top_k: i64,
        experts: i64,
        hidden: i64,
        inner: i64,
        down_stride: i64,
    ):
        attrs.cuda.grid_dim = loop.blocks(tiles.count(tokens * top_k, experts, hidden))
        attrs.cuda.block_dim = roles.threads
        attrs.cuda.min_blocks = tiling.resident
        attrs.cuda.dynamic_smem_bytes = tiling.shared_bytes()
        gated_map = loop.a.map_of(gated, tiling.rows, inner, inner)
        weights_map = loop.b.map_of(routes, hidden, inner, down_stride)
        products_map = writer.map_of(products, tiling.rows, hidden, hidden)
        if THREAD == 0:
            prefetch_map(gated_map)
            prefetch_map(weights_map)
            prefetch_map(products_map)
            loop.pipe.prepare()
            proxy_fence()
        syncthreads()

        count, warp = cast(tiles.count(tokens * top_k, experts, hidden), i32), warp_number()
        tile, index, turn = register_tensor(i32, [4]), blockIdx.x, u32(0)
        if warp < CONSUMER_WARPS:
            roles.become_producer()
            if warp == 0 and is_elected():
                while tiles.take(tile, ~index, routes, count, hidden):
                    to_down = table[2 * cast(experts, i32) + tile[0]] - cast(routes, i64)
                    turn = feed(turn, 0, inner, gated_map, *tiles.window(tile, inner), weights_map, to_down, tile[3])
        else:
            roles.become_consumer()
            sums = register_tensor(f32, loop.sums.shape)
            while tiles.take(tile, ~index, routes, count, hidden):
                turn = loop.multiply(sums, turn, inner, warp - CONSUMER_WARPS)
                writer.write(products_map, *tiles.window(tile, hidden), tile[3], sums, warp - CONSUMER_WARPS)
            await_stores()

    return project_down
