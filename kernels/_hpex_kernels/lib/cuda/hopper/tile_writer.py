"""Sends a warp's finished sums to global memory, a panel at a time. No warp waits for another, or for the memory."""

import math

from hidet.ir.func import Function
from hidet.lang import f32, i32, i64, register_tensor, u8, u32
from hidet.lang.cuda import syncwarp

from _hpex_kernels.kernel import ITEM_BYTES, Dtype
from _hpex_kernels.lib.cuda.hopper.copies import commit_stores
from _hpex_kernels.lib.cuda.hopper.matrix_copy import MatrixCopy
from _hpex_kernels.lib.cuda.hopper.products import WARP_ROWS, Held, word_stager
from _hpex_kernels.lib.cuda.hopper.roles import fenced, is_elected, proxy_fence
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.cuda.warp_tile import WarpTile, stager
from _hpex_kernels.lib.hopper_tiling import LINE_BYTES, HopperTiling
from _hpex_kernels.lib.script import script, unrolled


def _panel_stager(tile: WarpTile, panel: SharedTile) -> Function:
    if panel.dtype == "float32":
        return stager(tile, panel)
    rounded = Held(tile, panel.dtype)
    stage_words = word_stager(rounded, panel)

    @script
    def stage(start: i32, first_row: i32, sums: tile.type):
        words = register_tensor(u32, rounded.shape)
        rounded.pack(words, sums)
        stage_words(start, first_row, words)

    return stage


class TileWriter:
    """Each consumer's warp calls `write(out_map, distance, top, left, sums, warp)`, and `await_stores` before it ends.

    The map and the distance are a `MatrixCopy`'s, and what lies outside the matrix is left out.
    """

    def __init__(self, dtype: Dtype, tile: WarpTile, tiling: HopperTiling):
        part = WarpTile(WARP_ROWS, math.gcd(tile.columns, LINE_BYTES // ITEM_BYTES[dtype]))
        panel, panels = SharedTile(dtype, WARP_ROWS, part.columns), tile.columns // part.columns
        places = math.gcd(panels, tiling.outgoing)  # so that every tile starts with the first
        copy, stage = MatrixCopy(panel), _panel_stager(part, panel)
        await_place = fenced(f"cp.async.bulk.wait_group.read {places - 1};")

        @script
        def write(out_map: ~u8, distance: i64, top: i32, left: i32, sums: tile.type, warp: i32):
            values, stores = register_tensor(f32, part.shape), is_elected()
            for number in unrolled(panels):
                start = tiling.outgoing_start + (warp * places + number % places) * panel.bytes
                for r, c in part.registers():
                    values[r, c] = sums[r, number * part.lane_columns + c]
                await_place()
                syncwarp()
                stage(start, 0, values)
                proxy_fence()
                syncwarp()
                if stores:
                    copy.store(out_map, start, distance, top + warp * WARP_ROWS, left + number * part.columns)
                    commit_stores()

        self.write, self.map_of = write, copy.map_of
