"""What the backward stages agree on: the tiles in shared memory and in registers, and the places in scratch."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, f32, i32, i64
from hidet.lang.cuda import syncthreads

from _hpex_kernels.attention.cuda.backward.call import Call, parameters
from _hpex_kernels.attention.cuda.masks import Mask
from _hpex_kernels.attention.cuda_backward_schedule import BackwardTiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.block_tile import BlockTile
from _hpex_kernels.lib.cuda.global_sums import GlobalSums
from _hpex_kernels.lib.cuda.shared_tile import SharedTile
from _hpex_kernels.lib.cuda.tile_copy import Loader, storer
from _hpex_kernels.lib.script import script

TOP, RECIPROCAL, DELTA = range(3)
"""A tile's notes are each of these floats for all of its rows, and then their spans."""


def fetcher(tile: SharedTile, channels: int, threads: int, aligned: bool) -> Function:
    """`fetch(start, source, stride, rows)` starts the load of a tile."""
    loader = Loader(tile, threads, aligned)

    @script
    def fetch(start: i32, source: tile.pointer, stride: i64, rows: i32):
        loader.load(start, loader.cursor(source, stride), rows, channels, stride)

    return fetch


class Gradient:
    """A tile of dq, dk or dv: in registers as `tile`, in scratch as `sums`, and at last rounded into its tensor."""

    def __init__(self, problem: Problem, tiles: BackwardTiles, target: Target, staged: SharedTile, channels: int):
        self.tile = BlockTile(staged.rows, staged.width, tiles.warps)
        self.part, self.sums = self.tile.part, GlobalSums(self.tile, target)
        self.finish = self.sums.finisher(problem.dtype, channels, problem.aligned)
        stage, store = self.tile.stager(staged), storer(staged, tiles.threads, problem.aligned)

        @script
        def write(tensor: staged.pointer, stride: i64, rows: i32, factor: f32, sums: self.part.type):
            """By way of the start of shared memory, so that whole chunks are stored."""
            self.part.scale(sums, factor)
            syncthreads()
            stage(0, sums)
            syncthreads()
            store(tensor, 0, rows, channels, stride)

        self.write = write


class Layout:
    def __init__(self, problem: Problem, tiles: BackwardTiles, target: Target):
        self.problem, self.tiles = problem, tiles
        self.queries = SharedTile(problem.dtype, tiles.rows, tiles.head)
        self.grads = SharedTile(problem.dtype, tiles.rows, tiles.value_head)
        self.keys = SharedTile(problem.dtype, tiles.keys, tiles.head)
        self.values = SharedTile(problem.dtype, tiles.keys, tiles.value_head)
        self.weights = SharedTile(problem.dtype, tiles.rows, tiles.keys)

        self.scores = BlockTile(tiles.rows, tiles.keys, tiles.warps, interleaved=False)
        self.dq = Gradient(problem, tiles, target, self.queries, problem.head)
        self.dk = Gradient(problem, tiles, target, self.keys, problem.head)
        self.dv = Gradient(problem, tiles, target, self.values, problem.value_head)

        self.mask = Mask(problem, self.scores.part)
        self.Parameters = parameters(problem, self.queries.pointer, self.mask.pointer)

    def dv_factor(self, call: Call) -> Expr:
        """The weights leave `boost` out, which could overflow float16."""
        return (call.boost if self.problem.dropout else f32(1.0)) * call.scales.of_dv

    def note_index(self, field: int, row: Expr | int) -> Expr:
        return field * self.tiles.rows + row

    def first_tile(self, first_key: Expr) -> Expr | int:
        """Of a head's tiles of queries, the first that sees the key."""
        return first_key // self.tiles.rows if self.problem.causal else 0

    def tiles_a_head(self, call: Call) -> Expr:
        return ceil_div(call.queries, self.tiles.rows)

    def query_tile(self, call: Call, sequence: Expr, head: Expr, tile: Expr | int) -> Expr:
        """Its number among those of all heads, by which the next three find its part of scratch."""
        return (sequence * call.heads + head) * self.tiles_a_head(call) + tile

    def locate_queries(self, call: Call, number: Expr) -> list[Expr]:
        """The sequence, head and first query of the tile with that number."""
        head, tile = number // self.tiles_a_head(call), number % self.tiles_a_head(call)
        return [head // call.heads, head % call.heads, tile * self.tiles.rows]

    def dq_sums(self, call: Call, number: Expr) -> Expr:
        return call.scratch + cast(number, i64) * self.dq.sums.floats

    def notes(self, call: Call, number: Expr) -> Expr:
        start = self.tiles.scratch(self.problem, call.sizes).notes
        return call.scratch + start + cast(number, i64) * (self.tiles.note_bytes(self.problem) // 4)

    def hull(self, call: Call, number: Expr) -> Expr:
        """Of the tile's spans."""
        return cast(call.scratch + self.tiles.scratch(self.problem, call.sizes).hulls, ~i32) + 2 * cast(number, i64)

    def partials(self, call: Call, source: Expr, tile: Expr, split: Expr | int) -> Expr:
        """One split's sums of dk, and behind them of dv, for a tile of a head of keys counted through the batch."""
        number = (source * ceil_div(call.sizes.keys, self.tiles.keys) + tile) * call.splits + split
        return call.scratch + self.tiles.scratch(self.problem, call.sizes).partials + number * self.tiles.partial_floats
