"""A block's tile of a matrix product: a pipeline of asynchronous copies that feeds the tensor cores."""

from typing import Any

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, grid, i32, i64, meta, register_tensor, repeat, spatial, u32
from hidet.lang.cuda import syncthreads

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import WORDS, Elements
from _hpex_kernels.lib.cuda.operand import Gather, Operand, fetcher, fragment_loader
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import THREAD, Index, shared_at
from _hpex_kernels.lib.cuda.tile_copy import commit_copies, wait_for_copies
from _hpex_kernels.lib.cuda.warp_step import WarpStep
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN, LANE_ROW, WarpTile
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.lib.tiling import Tiling


class MainLoop:
    """`run(a, a_pitch, rows, row_ids, b, second_b, b_pitch, columns, depth)` leaves a tile's sums in shared memory.

    The pointers are to the tile's first line, and `rows` and `columns` count the lines that exist from there on. The
    operands have one dtype, or are both FP8. With two `matrices`, A multiplies `second_b` too. If it `gathers`, row r
    of the tile is row `row_ids[r]` of `a`. Whatever is not needed is ignored. A second run needs a barrier first.
    """

    def __init__(
        self, a: Operand, b: Operand, tiling: Tiling, target: Target, matrices: int = 1, gathers: bool = False
    ):
        self._a, self._b, self._tiling, self._matrices = a, b, tiling, matrices
        self._a_tile, self._b_tile = a.tile(tiling.rows, tiling), b.tile(tiling.columns, tiling)
        self._warp_columns = tiling.columns // tiling.warps_across
        self._sums = WarpTile(tiling.rows // tiling.warps_down, matrices * self._warp_columns)
        warps = spatial(tiling.warps_deep, tiling.warps_down, tiling.warps_across)
        self._layer, down, across = warps.map(THREAD // WARP)
        self._first_row, self._first_column = down * self._sums.rows, across * self._warp_columns

        self.run = self._runner(WarpStep(self._sums, a.dtype, b.dtype, target), gathers)

    def pieces(self, lanes: int):
        """`for row, piece in loop.pieces(lanes)`: this thread's share of the tile. Rows may run past its last."""
        across = min(self._tiling.columns // lanes, self._tiling.threads)
        down = self._tiling.threads // across
        turns = repeat(ceil_div(self._tiling.rows, down), self._tiling.columns // lanes // across, attrs="u2u")
        return (turns * spatial(down, across)).on(THREAD)

    def reader(self, lanes: int) -> Function:
        """`read(values, matrix, row, column)` gives so many neighbouring sums."""
        floats, layers = Elements("float32", lanes), self._tiling.warps_deep

        @script
        def read(values: ~f32, matrix: i32, row: i32, column: i32):
            floats.load(values, self._sum_at(matrix, 0, row, column))
            more = register_tensor(f32, [lanes])
            for layer in unrolled(layers):
                if layer > 0:
                    floats.load(more, self._sum_at(matrix, layer, row, column))
                    for i in unrolled(lanes):
                        values[i] += more[i]

        return read

    def _sum_at(self, matrix: Index, layer: Index, row: Index, column: Index) -> Expr:
        tiling = self._tiling
        return shared_at(0, f32) + (
            ((matrix * tiling.warps_deep + layer) * tiling.rows + row) * tiling.sums_pitch + column
        )

    def _stager(self) -> Function:
        """Puts each warp's sums in their places, whatever order the tensor core had the lines in."""
        groups = self._warp_columns // 16

        @script
        def stage(sums: self._sums.type):
            quad = register_tensor(f32, [4])
            for r, matrix, group in unrolled(self._sums.lane_rows, self._matrices, groups):
                row = r // 2 * 16 + 2 * LANE_ROW + r % 2 if self._a.is_interleaved else WarpTile.row(r)
                place = self._sum_at(matrix, self._layer, self._first_row + row, self._first_column + 16 * group)
                first = 4 * (matrix * groups + group)
                if self._b.is_interleaved:
                    for half, later in unrolled(2, 2):
                        quad[2 * later + half] = sums[r, first + 2 * half + later]
                    cast(place + 2 * LANE_COLUMN, ~WORDS[4])[0] = cast(quad, ~WORDS[4])[0]
                else:
                    for half in unrolled(2):
                        pair = cast(~sums[r, first + 2 * half], ~WORDS[2])
                        cast(place + 8 * half + LANE_COLUMN, ~WORDS[2])[0] = pair[0]

        return stage

    def _step_loader(self) -> Function:
        """`load(a_words, b_words, start, step)` reads one step of the stage at `start`."""
        first_step, groups = self._layer * self._tiling.steps, self._warp_columns // 16
        load_a = fragment_loader(self._a, self._a_tile, True, self._first_row, first_step)
        load_b = fragment_loader(self._b, self._b_tile, False, self._first_column, first_step)

        @script
        def load(a_words: ~u32, b_words: ~u32, start: i32, step: i32):
            for i in unrolled(self._sums.rows // 16):
                load_a(a_words + 4 * i, start, 16 * i, step)
            for matrix, j in unrolled(self._matrices, groups):
                b_start = start + self._a_tile.bytes + matrix * self._b_tile.bytes
                load_b(b_words + 4 * (matrix * groups + j), b_start, 16 * j, step)

        return load

    def _stage_fetcher(self, gather: Gather | None, sources_type: Any) -> Function:
        """`fetch(start, term, held_ids, *sources)` issues one stage as one group of copies."""
        a_tile, b_tile, threads = self._a_tile, self._b_tile, self._tiling.threads
        fetch_a, fetch_b = fetcher(self._a, a_tile, threads), fetcher(self._b, b_tile, threads)
        gathers = gather is not None

        @script
        def fetch(start: i32, term: i32, held_ids: ~i32, sources: sources_type):
            a, a_pitch, rows, row_ids, b, second_b, b_pitch, columns, depth = sources
            if gathers:
                gather.fetch(start, a, a_pitch, rows, term, depth, row_ids, held_ids)
            else:
                fetch_a(start, a, a_pitch, rows, term, depth)
            fetch_b(start + a_tile.bytes, b, b_pitch, columns, term, depth)
            if self._matrices == 2:
                fetch_b(start + a_tile.bytes + b_tile.bytes, second_b, b_pitch, columns, term, depth)
            commit_copies()

        return fetch

    def _runner(self, product: WarpStep, gathers: bool) -> Function:
        """Each step's registers load during the step before, so a stage's barrier comes ahead of its last step."""
        tiling, tile, b_pointer = self._tiling, self._sums, self._b_tile.pointer
        stages, steps, stage_bytes = tiling.stages, tiling.steps, tiling.stage_bytes(self._matrices)
        stage_terms = tiling.depth_bytes // self._a_tile.item_bytes
        sources_type = meta.types([self._a_tile.pointer, i64, i32, ~i32, b_pointer, b_pointer, i64, i32, i32])
        gather = Gather(self._a, self._a_tile, tiling.threads) if gathers else None
        fetch, load_step, stage = self._stage_fetcher(gather, sources_type), self._step_loader(), self._stager()
        held_count, multiply, is_short = gather.count if gather else 1, product.multiply, product.is_short

        @script
        def run(sources: sources_type):
            rows, row_ids, depth = sources[2], sources[3], sources[8]
            held_ids = register_tensor(i32, [held_count])
            if gathers:
                gather.look_up(held_ids, row_ids, rows)
            for ahead in repeat(stages - 1, attrs="u1").on(0):
                fetch(ahead * stage_bytes, ahead * stage_terms, held_ids, *sources)
            sums, recent = register_tensor(f32, tile.shape), register_tensor(f32, tile.shape)
            a_words, b_words = register_tensor(u32, [2, tile.rows // 4]), register_tensor(u32, [2, tile.columns // 4])
            tile.clear(sums)
            wait_for_copies(stages - 2)
            syncthreads()
            current, vacant = 0, (stages - 1) * stage_bytes
            load_step(~a_words[0, 0], ~b_words[0, 0], current, 0)
            for turn in grid(ceil_div(depth, stage_terms), attrs="u1"):
                fetch(vacant, (turn + stages - 1) * stage_terms, held_ids, *sources)
                if is_short:
                    tile.clear(recent)
                for step in unrolled(steps):
                    if step == steps - 1:
                        wait_for_copies(stages - 2)
                        syncthreads()
                        vacant = current
                        current = 0 if current == (stages - 1) * stage_bytes else current + stage_bytes
                    load_step(~a_words[1 - step % 2, 0], ~b_words[1 - step % 2, 0], current, (step + 1) % steps)
                    multiply(recent if is_short else sums, ~a_words[step % 2, 0], ~b_words[step % 2, 0])
                if is_short:  # so the tensor core sums one stage at a time
                    for r, c in tile.registers():
                        sums[r, c] += recent[r, c]
            tile.scale(sums, product.shortfall)
            wait_for_copies(0)
            syncthreads()
            stage(sums)
            syncthreads()

        return run
