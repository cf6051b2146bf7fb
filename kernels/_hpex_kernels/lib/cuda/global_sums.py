"""Sums of a `BlockTile` in global memory, where several blocks contribute to them.

They lie as the tensor core leaves them, in fragments of 16 x 8, so that each instruction of a warp covers whole lines.
From sm_90 on an atomic addition takes a lane's four sums at once, and a fragment is `[lane, 4]`. Before, `[4, lane]`.
"""

from hidet.ir.func import Function
from hidet.lang import asm, f32, i32, i64, register_tensor, spatial

from _hpex_kernels.kernel import Dtype, Target, access_lanes
from _hpex_kernels.lib.cuda.block_tile import BlockTile
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.warp_tile import LANE, pair_column
from _hpex_kernels.lib.script import script, unrolled

_FRAGMENT = 16 * 8
_quads = Elements("float32", 4)


@script
def _add_together(target: ~f32, terms: ~f32):
    inputs = [target, terms[0], terms[1], terms[2], terms[3]]
    asm("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};", inputs=inputs, is_volatile=True)


@script
def _add_apart(target: ~f32, terms: ~f32):
    for i in unrolled(4):
        asm("red.global.add.f32 [%0], %1;", inputs=[target + i * WARP, terms[i]], is_volatile=True)


@script
def _store_apart(target: ~f32, terms: ~f32):
    for i in unrolled(4):
        target[i * WARP] = terms[i]


class Fragments:
    """How a target moves a lane's four sums, which start `lane_pitch` floats a lane in and lie `term_pitch` apart."""

    def __init__(self, target: Target):
        if target.generation >= 90:
            self.lane_pitch, self.term_pitch, self.add, self.store = 4, 1, _add_together, _quads.store
        else:
            self.lane_pitch, self.term_pitch, self.add, self.store = 1, WARP, _add_apart, _store_apart


class GlobalSums:
    """`add(target, sums)` is atomic, and takes subnormal numbers for zero. `store(target, sums)` overwrites."""

    def __init__(self, tile: BlockTile, target: Target):
        self._tile, self._fragments = tile, Fragments(target)
        self.floats, self.tasks = tile.rows * tile.columns, tile.rows * tile.columns // 16
        self.add, self.store = self._writer(self._fragments.add), self._writer(self._fragments.store)

    def _writer(self, write_quad: Function) -> Function:
        tile, lane_pitch = self._tile, self._fragments.lane_pitch

        @script
        def write_sums(target: ~f32, sums: tile.part.type):
            quad = register_tensor(f32, [4])
            mine = target + (tile.first_row * tile.columns + tile.first_column * 16 + LANE * lane_pitch)
            if tile.works:
                for i, pair in unrolled(tile.part.rows // 16, tile.part.columns // 8):
                    for lower, later in unrolled(2, 2):
                        quad[2 * lower + later] = sums[2 * i + lower, 2 * pair + later]
                    write_quad(mine + 16 * (i * tile.columns + pair_column(pair, tile.spread)), quad)

        return write_sums

    def finisher(self, dtype: Dtype, columns: int, aligned: bool) -> Function:
        """Adds up `count` matrices that lie `pitch` apart, and stores a multiple of their first `rows` and `columns`.

        Each of `tasks` threads takes what four neighbouring lanes held: eight columns of two rows.
        """
        lanes = access_lanes(dtype) if aligned else 1
        outputs, fragments_across = Elements(dtype, lanes), self._tile.columns // 8
        workers = spatial(self._tile.rows // 16, 8, fragments_across)
        lane_pitch, term_pitch = self._fragments.lane_pitch, self._fragments.term_pitch
        quad_pitch = max(lane_pitch, term_pitch)

        @script
        def gather(totals: f32[2, 8], fragment: ~f32, row: i32):
            quad = register_tensor(f32, [4])
            for i in unrolled(4):  # a quad is the terms of one lane, or one term of each lane
                _quads.load(quad, fragment + 4 * row * lane_pitch + i * quad_pitch)
                for j in unrolled(4):
                    lane, term = i if term_pitch == 1 else j, j if term_pitch == 1 else i
                    totals[term // 2, 2 * lane + term % 2] += quad[j]

        @script
        def finish(
            target: outputs.pointer, stride: i64, rows: i32, factor: f32, sums: ~f32, count: i32, pitch: i64, task: i32
        ):
            down, row, across = workers.map(task)
            if task < self.tasks:
                totals = register_tensor(f32, [2, 8])
                for lower, column in unrolled(2, 8):
                    totals[lower, column] = 0.0
                for part in range(count):
                    gather(totals, sums + part * pitch + (down * fragments_across + across) * _FRAGMENT, row)
                for lower, column in unrolled(2, 8):
                    totals[lower, column] *= factor
                for lower, piece in unrolled(2, 8 // lanes):
                    at_row, at_column = 16 * down + 8 * lower + row, 8 * across + piece * lanes
                    if at_row < rows and at_column < columns:
                        outputs.store(target + at_row * stride + at_column, ~totals[lower, piece * lanes])

        return finish
