"""The main stage. A block keeps a tile of keys, and meets every tile of queries that sees them, in all the group's
heads. With `splits`, so many blocks take those tiles in turn.

Shared memory holds dS, P, the keys' side, and `stages` times the queries' side.
"""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, register_tensor
from hidet.lang.cuda import blockIdx, syncthreads

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.backward.step import Step, await_copies
from _hpex_kernels.attention.cuda.order import work_finder
from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cuda.reduce import WARP, lowest_bit, vote
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.script import larger, script

_SLOPES = 0


def _turn_finder(layout: Layout) -> Function:
    """The block's first turn from `turn` on whose spans reach its keys. A warp looks at 32 of them at once."""

    @script
    def find_turn(turn: i32, turns: i32, source: i32, first_key: i32, arguments: layout.Parameters) -> i32:
        call, searching = named(arguments), layout.problem.spans
        while searching and turn < turns:
            mine, reaches = turn + LANE * call.splits, False
            if mine < turns:
                hull = layout.hull(call, source * turns + mine)
                reaches = hull[0] < first_key + layout.tiles.keys and first_key < hull[1]
            votes = vote(reaches)
            searching = votes == 0
            turn += (WARP if searching else lowest_bit(votes)) * call.splits
        return turn

    @script
    def take_every_turn(turn: i32, turns: i32, source: i32, first_key: i32, arguments: layout.Parameters) -> i32:
        return turn

    return find_turn if layout.problem.spans else take_every_turn


def _sweeper(step: Step) -> Function:
    layout, problem, tiles = step.layout, step.layout.problem, step.layout.tiles
    dq, dk, dv = layout.dq, layout.dk, layout.dv
    weights, key_side = layout.weights.bytes, 2 * layout.weights.bytes
    first_side = key_side + tiles.key_bytes(problem)
    last_side = first_side + (tiles.stages - 1) * tiles.query_bytes(problem)
    differentiate, find_turn = step.differentiator(_SLOPES, weights), _turn_finder(layout)
    add_dv = dv.tile.product(layout.weights, layout.grads, transposed=True)
    add_dk = dk.tile.product(layout.weights, layout.queries, transposed=True)
    add_dq = dq.tile.product(layout.weights, layout.keys, transposed=False)

    @script
    def share_dq(sums: ~f32):
        share = register_tensor(f32, dq.part.shape)
        dq.part.clear(share)
        add_dq(share, _SLOPES, key_side)
        dq.sums.add(sums, share)

    @script
    def sweep(
        dk_sums: dk.part.type,
        dv_sums: dv.part.type,
        source: i32,
        first_key: i32,
        split: i32,
        arguments: layout.Parameters,
    ):
        """Turns run through the tiles of one head after another."""
        call = named(arguments)
        sequence, kv_head = source // call.kv_heads, source % call.kv_heads
        first_tile = first_key // tiles.rows if problem.causal else 0
        head_turns = larger(layout.tiles_a_head(call) - first_tile, 0)
        turns, side, head, tile = call.group * head_turns, first_side, 0, 0

        turn = find_turn(split, turns, source, first_key, *arguments)
        if turn < turns:
            head, tile = kv_head * call.group + turn // head_turns, first_tile + turn % head_turns
            step.fetch_keys(key_side, sequence, kv_head, first_key, *arguments)
            step.fetch_queries(side, sequence, head, tile, *arguments)
        while turn < turns:
            turn = find_turn(turn + call.splits, turns, source, first_key, *arguments)
            next_head, next_tile = kv_head * call.group + turn // head_turns, first_tile + turn % head_turns
            next_side = first_side + last_side - side
            await_copies()
            if tiles.stages == 2 and turn < turns:
                step.fetch_queries(next_side, sequence, next_head, next_tile, *arguments)

            differentiate(side, key_side, sequence, head, kv_head, tile * tiles.rows, first_key, *arguments)
            add_dv(dv_sums, weights, side + step.grads_offset)
            add_dk(dk_sums, _SLOPES, side)
            if tiles.stages == 1 and turn < turns:  # dq does not need the queries' side, and hides its load
                syncthreads()
                step.fetch_queries(next_side, sequence, next_head, next_tile, *arguments)
            if not problem.deterministic:
                share_dq(layout.dq_sums(call, layout.query_tile(call, sequence, head, tile)))
            side, head, tile = next_side, next_head, next_tile

    return sweep


def key_sweep(step: Step) -> Function:
    layout, problem, tiles = step.layout, step.layout.problem, step.layout.tiles
    dk, dv, sweep = layout.dk, layout.dv, _sweeper(step)
    query_bytes = (problem.head + problem.value_head) * ITEM_BYTES[problem.dtype] + 4 * problem.head  # with dq's sums
    find_work = work_finder(problem.causal, query_bytes, last_is_longest=False)

    @script
    def attention_backward_keys(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = tiles.key_tiles(call.sizes) * call.splits
        attrs.cuda.block_dim = tiles.threads
        attrs.cuda.min_blocks = tiles.blocks_by_registers
        attrs.cuda.dynamic_smem_bytes = tiles.key_sweep_bytes(problem)
        index, split = cast(blockIdx.x, i32) // call.splits, cast(blockIdx.x, i32) % call.splits
        sources, source, tile = call.sizes.batch * call.kv_heads, 0, 0
        find_work(~source, ~tile, index, sources, ceil_div(call.keys, tiles.keys), call.group * call.queries)
        first_key = tile * tiles.keys

        dk_sums, dv_sums = register_tensor(f32, dk.part.shape), register_tensor(f32, dv.part.shape)
        dk.part.clear(dk_sums)
        dv.part.clear(dv_sums)
        sweep(dk_sums, dv_sums, source, first_key, split, *arguments)

        if call.splits == 1:
            own, rows = [source // call.kv_heads, source % call.kv_heads, first_key], call.keys - first_key
            dk.write(call.dk.at(*own), call.dk.stride, rows, call.scale, dk_sums)
            dv.write(call.dv.at(*own), call.dv.stride, rows, layout.dv_factor(call), dv_sums)
        else:
            partials = layout.partials(call, source, tile, split)
            dk.sums.store(partials, dk_sums)
            dv.sums.store(partials + dk.sums.floats, dv_sums)

    return attention_backward_keys
