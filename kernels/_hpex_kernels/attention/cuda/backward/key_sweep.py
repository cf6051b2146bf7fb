"""The main stage. A block keeps a tile of keys, and meets every tile of queries that sees them, in all the group's
heads. If `splits` blocks share the keys, they take those tiles in turn.

Shared memory holds dS, P, the keys' side, and `stages` times the queries' side.
"""

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, register_tensor
from hidet.lang.cuda import blockIdx, syncthreads

from _hpex_kernels.attention.cuda.backward.call import for_sweep, named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.backward.step import Step, await_copies
from _hpex_kernels.attention.cuda.order import work_finder
from _hpex_kernels.attention.cuda_schedule import NOTE_BYTES
from _hpex_kernels.attention.maths import AMAX_DS, raise_amax
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.note import Note
from _hpex_kernels.lib.cuda.reduce import WARP, lowest_bit, reduce_lanes, vote
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.lanewise import larger_size
from _hpex_kernels.lib.script import larger, script

_BLOCK = Note(i32, i32, i32, i32)  # its sequence, head of keys, first key and split
_SIDE = Note(i32, i32)  # the head and the tile that a queries' side holds


def _tile_finder(layout: Layout) -> Function:
    """Moves `head` and `tile` on, `splits` tiles at a time, to the first that exists and may see the block's keys.
    If there is none, `head` ends as `end_head`."""

    @script
    def tiles_to_skip(hulls: ~i32, tiles_left: i32, splits: i32, first_key: i32) -> i32:
        """A warp looks at the spans of 32 tiles at once."""
        mine = LANE * splits
        stops = mine >= tiles_left
        if not stops:
            stops = hulls[2 * mine] < first_key + layout.tiles.keys and first_key < hulls[2 * mine + 1]
        votes = vote(stops)
        return (WARP if votes == 0 else lowest_bit(votes)) * splits

    @script
    def find_tile(head: ~i32, tile: ~i32, end_head: i32, sequence: i32, first_key: i32, arguments: layout.Parameters):
        call, skipped = named(arguments), 1
        while skipped > 0:
            while tile[0] >= layout.tiles_a_head(call) and head[0] < end_head:
                tile[0] -= larger(layout.tiles_a_head(call) - layout.first_tile(first_key), 0)
                head[0] += 1
            skipped = 0
            if layout.problem.spans and head[0] < end_head:
                hulls = layout.hull(call, layout.query_tile(call, sequence, head[0], tile[0]))
                skipped = tiles_to_skip(hulls, layout.tiles_a_head(call) - tile[0], call.splits, first_key)
                tile[0] += skipped

    return find_tile


class _Places:
    """In shared memory. The scores leave no register free, so it also holds what the block is working on."""

    def __init__(self, layout: Layout):
        problem, tiles = layout.problem, layout.tiles
        self.slopes, self.weights, self.key_side = 0, layout.weights.bytes, 2 * layout.weights.bytes
        self.first_side = self.key_side + tiles.key_bytes(problem)
        self._last_side = self.first_side + (tiles.stages - 1) * tiles.query_bytes(problem)
        self.block_note = tiles.key_sweep_bytes(problem) - NOTE_BYTES
        self.sequence, self.kv_head, self.first_key, self.split = _BLOCK.at(self.block_note)

    def side_note(self, side: Expr) -> Expr:
        return self.block_note + if_then_else(side == self.first_side, 16, 24)

    def other_side(self, side: Expr) -> Expr:
        return self.first_side + self._last_side - side


def _next_fetcher(step: Step, places: _Places) -> Function:
    layout, find_tile = step.layout, _tile_finder(step.layout)

    @script
    def fetch_next(side: i32, head: i32, tile: i32, arguments: layout.Parameters) -> bool:
        """Starts the load of the block's first tile from this one on, and returns whether there is one."""
        end_head = (places.kv_head + 1) * named(arguments).group
        find_tile(~head, ~tile, end_head, places.sequence, places.first_key, *arguments)
        if head < end_head:
            step.fetch_queries(side, places.sequence, head, tile, *arguments)
            _SIDE.write(places.side_note(side), head, tile)
        return head < end_head

    return fetch_next


def _sweeper(step: Step, places: _Places) -> Function:
    layout, problem, tiles = step.layout, step.layout.problem, step.layout.tiles
    dq, dk, dv = layout.dq, layout.dk, layout.dv
    sequence, kv_head, first_key, key_side = places.sequence, places.kv_head, places.first_key, places.key_side
    differentiate, fetch_next = step.differentiator(places.slopes, places.weights), _next_fetcher(step, places)
    add_dv = dv.tile.product(layout.weights, layout.grads, transposed=True)
    add_dk = dk.tile.product(layout.weights, layout.queries, transposed=True)
    add_dq = dq.tile.product(layout.weights, layout.keys, transposed=False)
    largest_size = reduce_lanes(larger_size, WARP)

    @script
    def share_dq(sums: ~f32):
        share = register_tensor(f32, dq.part.shape)
        dq.part.clear(share)
        add_dq(share, places.slopes, key_side)
        dq.sums.add(sums, share)

    @script
    def sweep(dk_sums: dk.part.type, dv_sums: dv.part.type, arguments: layout.Parameters):
        call, side = named(arguments), places.first_side
        more = fetch_next(side, kv_head * call.group, layout.first_tile(first_key) + places.split, *arguments)
        if more:
            step.fetch_keys(key_side, sequence, kv_head, first_key, *arguments)
        if problem.is_scaled:
            ds_size = 0.0
        while more:
            await_copies()
            here = _SIDE.at(places.side_note(side))
            if tiles.stages == 2:
                more = fetch_next(places.other_side(side), here[0], here[1] + call.splits, *arguments)
            meeting = [side, key_side, sequence, here[0], kv_head, here[1] * tiles.rows, first_key]
            if problem.is_scaled:
                differentiate(*meeting, *arguments, ~ds_size)
            else:
                differentiate(*meeting, *arguments)
            add_dv(dv_sums, places.weights, side + step.grads_offset)
            add_dk(dk_sums, places.slopes, side)

            head, tile = here
            if tiles.stages == 1:  # dq does not need the queries' side, and hides its load
                syncthreads()
                more = fetch_next(side, head, tile + call.splits, *arguments)
            if not problem.deterministic:
                share_dq(layout.dq_sums(call, layout.query_tile(call, sequence, head, tile)))
            side = places.other_side(side)
        if problem.is_scaled:
            ds_size = largest_size(ds_size)
            if LANE == 0:
                raise_amax(call.scales.amaxes + AMAX_DS, ds_size * call.scales.of_ds)

    return sweep


def key_sweep(step: Step) -> Function:
    layout, problem, tiles = step.layout, step.layout.problem, step.layout.tiles
    dk, dv, places = layout.dk, layout.dv, _Places(layout)
    sweep, find_work = _sweeper(step, places), work_finder(problem, sweeps_queries=True)

    @script
    def attention_backward_keys(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = tiles.key_tiles(call.sizes) * call.splits
        attrs.cuda.block_dim = tiles.threads
        attrs.cuda.min_blocks = 1  # or ptxas would spill to fit two
        attrs.cuda.dynamic_smem_bytes = tiles.key_sweep_bytes(problem)
        index, split = cast(blockIdx.x, i32) // call.splits, cast(blockIdx.x, i32) % call.splits
        sources, source, tile = call.sizes.batch * call.kv_heads, 0, 0
        find_work(~source, ~tile, index, sources, ceil_div(call.keys, tiles.keys), call.group * call.queries)
        _BLOCK.write(places.block_note, source // call.kv_heads, source % call.kv_heads, tile * tiles.keys, split)
        syncthreads()

        dk_sums, dv_sums = register_tensor(f32, dk.part.shape), register_tensor(f32, dv.part.shape)
        dk.part.clear(dk_sums)
        dv.part.clear(dv_sums)
        sweep(dk_sums, dv_sums, *for_sweep(arguments))

        sequence, kv_head, first_key = places.sequence, places.kv_head, places.first_key
        if call.splits == 1:
            own, rows = [sequence, kv_head, first_key], call.keys - first_key
            dk.write(call.dk.at(*own), call.dk.stride, rows, call.scales.of_dk(call.scale), dk_sums)
            dv.write(call.dv.at(*own), call.dv.stride, rows, layout.dv_factor(call), dv_sums)
        else:
            partials = layout.partials(call, sequence * call.kv_heads + kv_head, first_key // tiles.keys, places.split)
            dk.sums.store(partials, dk_sums)
            dv.sums.store(partials + dk.sums.floats, dv_sums)

    return attention_backward_keys
