"""The main loop of both kernels: one block's queries meet a range of keys, a tile at a time.

Shared memory holds the queries, then `stages` tiles of keys, then as many of values. Copies are committed in the order
of their use, K0 V0 K1 V1 and so on. While one tile is multiplied, all the other places are being filled.
A mask that is staged follows the values, and each of its tiles travels with theirs.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import f32, i32, i64, meta, register_tensor, spatial, u32
from hidet.lang.cuda import syncthreads

from _hpex_kernels.attention.cuda.extras import Extras
from _hpex_kernels.attention.cuda.fp8 import QuadTile, score_multiplier, value_product
from _hpex_kernels.attention.cuda.masks import Mask, masker
from _hpex_kernels.attention.cuda.softcap import capper, factor_of
from _hpex_kernels.attention.cuda.softmax import OnlineSoftmax
from _hpex_kernels.attention.cuda.staged_mask import StagedMask
from _hpex_kernels.attention.cuda.windows import Windows
from _hpex_kernels.attention.cuda_schedule import Tiles, padded
from _hpex_kernels.attention.maths import Parameters
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.sequences import page_at
from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import THREAD, SharedTile
from _hpex_kernels.lib.cuda.tile_copy import Loader, commit_copies, gatherer, wait_for_copies
from _hpex_kernels.lib.cuda.warp_tile import RowProduct, WarpTile, chained_product
from _hpex_kernels.lib.script import script, smaller

QUERY_START = 0


class _Ring:
    """The `stages` places through which the tiles of keys, or of values, pass. Their `Layout` is a row's stride."""

    Layout = meta.types([i64])

    def __init__(self, tile: SharedTile, start: int, tiles: Tiles, aligned: bool):
        self._start, self._stages, self._tile_bytes = start, tiles.stages, tile.bytes
        self.end = start + tiles.stages * tile.bytes
        self._define(tile, tiles.threads, aligned)

    def _define(self, tile: SharedTile, threads: int, aligned: bool) -> None:
        loader = Loader(tile, threads, aligned)

        @script
        def fetch(step: i32, cursor: tile.pointer, keys: i32, channels: i32, stride: i64) -> tile.pointer:
            """Starts the load of a step's tile, if there is such a step. Returns the cursor of the next."""
            left = keys - step * tile.rows
            if left > 0:
                loader.load(self.place(step), cursor, left, channels, stride)
            commit_copies()
            return cursor + tile.rows * stride

        self.cursor, self.fetch = loader.cursor, fetch

    def place(self, step: Expr) -> Expr:
        return self._start + step % self._stages * self._tile_bytes


def _paged_offset(row: Expr, first: Expr, last: Expr, *layout: Expr) -> Expr:
    page_stride, stride, table, pages, page_size = layout
    key = smaller(first + row, last)  # the table may end there
    return page_at(table, key // page_size, pages) * page_stride + key % page_size * stride


class _PagedRing(_Ring):
    """Its `Layout` is the sweep's first key, the strides of pages and of rows, and what `Sequences.paging` gives."""

    Layout = meta.types([i32, i64, i64, ~i32, i32, i32])

    def _define(self, tile: SharedTile, threads: int, aligned: bool) -> None:
        gather = gatherer(tile, threads, aligned, _paged_offset, meta.types([i32, *self.Layout.arg_types]))

        @script
        def fetch(step: i32, pool: tile.pointer, keys: i32, channels: i32, layout: self.Layout) -> tile.pointer:
            left, first = keys - step * tile.rows, layout[0] + step * tile.rows
            if left > 0:
                gather(self.place(step), pool, left, channels, first, first + left - 1, *layout[1:])
            commit_copies()
            return pool

        self.cursor, self.fetch = lambda pool, *layout: pool, fetch


class Sweep:
    """A kernel starts the load of its queries into `queries`, calls `run`, and then owns the shared memory again."""

    def __init__(self, problem: Problem, tiles: Tiles, target: Target, stages_mask: bool):
        self.problem, self.tiles, self.target = problem, tiles, target
        self.queries = SharedTile(problem.dtype, tiles.rows, padded(problem.head))
        self.keys = SharedTile(problem.dtype, tiles.keys, padded(problem.head))
        self.values = SharedTile(problem.dtype, tiles.keys, tiles.values)
        self.pointer = self.queries.pointer
        self.out_pointer = SharedTile(problem.out_dtype, tiles.rows, tiles.values).pointer

        self.scores = WarpTile(tiles.rows // tiles.row_warps, tiles.keys // tiles.key_warps)
        self.outputs = (QuadTile if problem.is_fp8 else WarpTile)(self.scores.rows, tiles.values)
        row_warp, self.key_warp = spatial(tiles.row_warps, tiles.key_warps).map(THREAD // WARP)
        self.warp_row = row_warp * self.scores.rows if tiles.row_warps > 1 else 0
        self.warp_key = self.key_warp * self.scores.columns if tiles.key_warps > 1 else 0

        self._fetches_mask = stages_mask and bool(problem.mask)
        self.mask: StagedMask | Windows | Mask
        if stages_mask:
            self.mask = StagedMask(problem, tiles, self.scores, self.warp_row)
        else:
            self.mask = Windows(self.scores) if problem.packed else Mask(problem, self.scores)
        self.softmax = OnlineSoftmax(problem, self.scores, self.outputs)
        self.extras = Extras(problem, tiles, self.scores, self.warp_row)
        self.run = self._runner()

    def channels_from(self, first_channel: Expr) -> Expr | int:
        """How many output channels a block has. It is a constant unless the last slice is narrower."""
        width, value_head = self.tiles.values, self.problem.value_head
        if value_head <= width or value_head % width == 0:
            return min(width, value_head)
        return smaller(value_head - first_channel, width)

    def _products(self) -> tuple[RowProduct, float, Function, float]:
        """Of the queries with the keys, and of the weights with the values. After each, what its sums lack."""
        first, second = (
            (self.scores, self.queries, self.keys, self.tiles.held),
            (self.outputs, self.scores, self.values),
        )
        if self.problem.is_fp8:
            mma, shortfall = score_multiplier(self.problem.dtype, self.target)
            return RowProduct(*first, mma), shortfall, *value_product(*second, self.target)
        return RowProduct(*first), 1.0, chained_product(*second), 1.0

    def _runner(self) -> Function:
        tiles, head, scores, softmax = self.tiles, self.problem.head, self.scores, self.softmax
        stages, in_flight, warp_row, warp_key = tiles.stages, 2 * tiles.stages - 2, self.warp_row, self.warp_key
        Ring = _PagedRing if self.problem.packed == "pages" else _Ring
        key_ring = Ring(self.keys, self.queries.bytes, tiles, self.problem.aligned)
        value_ring = Ring(self.values, key_ring.end, tiles, self.problem.aligned)
        scorer, score_shortfall, add_values, value_shortfall = self._products()
        mask_scores, cap_scores = masker(self.problem, scores, self.mask), capper(self.problem, scores)

        @script
        def await_next_tile():
            """The barrier also tells that every warp is done with the tile before, whose place can be refilled."""
            wait_for_copies(in_flight)
            syncthreads()

        @script
        def sweep(
            sums: self.outputs.type,
            tops: ~f32,
            totals: ~f32,
            k: self.pointer,
            k_layout: Ring.Layout,
            v: self.pointer,
            v_layout: Ring.Layout,
            channels: i32,
            keys: i32,
            first_query: i32,
            scale: f32,
            cap: Parameters(self.problem).Cap,
            masking: self.mask.Arguments,
        ):
            """`k`, `v` and the mask start at the first of `keys` keys, from which `first_query` counts too.

            The sums are left to be divided by the totals. With sinks, the caller has started the tops and the totals.
            """
            k, v = key_ring.cursor(k, *k_layout), value_ring.cursor(v, *v_layout)
            for stage in meta.range(stages):
                k = key_ring.fetch(stage, k, keys, head, *k_layout)
                if stage < stages - 1:
                    if self._fetches_mask:
                        self.mask.fetch(stage, keys)
                    v = value_ring.fetch(stage, v, keys, channels, *v_layout)
            if self.problem.sinks:
                self.outputs.clear(sums)
            else:
                softmax.start(sums, tops, totals)
            tile, query_words = register_tensor(f32, scores.shape), register_tensor(u32, scorer.words_shape)
            if tiles.held:
                await_next_tile()
                scorer.hold(query_words, QUERY_START, warp_row)

            if score_shortfall != 1:
                scale *= score_shortfall
            step = 0
            while step * tiles.keys < keys:
                await_next_tile()
                if self._fetches_mask:  # now, while no scores take up the registers
                    self.mask.fetch(step + (stages - 1), keys)
                v = value_ring.fetch(step + (stages - 1), v, keys, channels, *v_layout)
                scores.clear(tile)
                scorer.multiply(tile, query_words, QUERY_START, warp_row, key_ring.place(step), warp_key)
                if self.problem.capped:
                    cap_scores(tile, scale, *cap)
                key = step * tiles.keys + warp_key
                if self._fetches_mask:
                    await_next_tile()
                place = self.mask.place(step, key, *masking)
                gain = mask_scores(tile, factor_of(scale, cap), keys - key, first_query + warp_row - key, *place)
                self.extras.amend_scores(tile, scale, key)

                if not self._fetches_mask:
                    await_next_tile()
                k = key_ring.fetch(step + stages, k, keys, head, *k_layout)
                softmax.raise_tops(tile, gain, sums, tops, totals)
                softmax.weigh(tile, gain, tops, totals)
                self.extras.amend_weights(tile, key)
                add_values(sums, tile, value_ring.place(step), warp_key)
                step += 1

            softmax.finish(totals)
            if value_shortfall != 1:
                self.outputs.scale(sums, value_shortfall)
            wait_for_copies(0)  # with no key in sight, the queries are still on their way
            syncthreads()

        return sweep
