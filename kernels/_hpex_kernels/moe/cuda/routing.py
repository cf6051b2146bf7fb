"""A counting sort of the pairs by expert. A block takes one run of the pairs, and has a thread for each expert.

Going forward, an expert's pairs take their slots in any order, as a product's rows do not mix. Gradients are summed
over the slots, so the backward pass asks for an order that is the same every time.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, meta, register_tensor, repeat, shared_tensor, spatial, u32
from hidet.lang.cuda import blockIdx, shfl_sync, syncthreads, threadIdx

from _hpex_kernels.kernel import ceil_div, next_power_of_two
from _hpex_kernels.lib.atomics import fetch_add
from _hpex_kernels.lib.cuda.elements import WORDS
from _hpex_kernels.lib.cuda.reduce import WARP, WHOLE_WARP, count_bits, lowest_bit, vote
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.moe.cuda_schedule import TILE_WORDS, most_tiles, routing_blocks
from _hpex_kernels.moe.problem import Problem

NO_SLOT = -1
_BAND_TILES = 8
"""A band is up to so many tiles of one expert. They run side by side, so that the cache serves their weights."""


def part_of_routes(name: str, tile_rows: int, routes: Expr, pairs: Expr, experts: Expr) -> Expr:
    """The `routes` scratch holds these, in this order:

    bands     for each tile: the expert, first slot, slots and first tile of its band. Spare tiles have 0 slots
    sources   each slot's token
    slots     each pair's slot
    order     each slot's pair
    counts    for each routing block, the pairs of each expert in its run
    """
    sources = routes + TILE_WORDS * most_tiles(tile_rows, pairs, experts, smaller)
    return sources + ["sources", "slots", "order", "counts"].index(name) * pairs


def tile_finder(rows: int, columns: int) -> Function:
    """`find(tile, routes, index, width)` gives a tile's expert, first slot, slots left and first column."""

    @script
    def find_tile(tile: ~i32, routes: ~i32, index: i32, width: i64):
        across, band = cast(ceil_div(width, columns), i32), register_tensor(i32, [TILE_WORDS])
        cast(band, ~WORDS[TILE_WORDS])[0] = cast(routes, ~WORDS[TILE_WORDS])[index // across]
        expert, first_slot, slots, first_tile = band[0], band[1], band[2], band[3]
        height, within = larger(ceil_div(slots, rows), i32(1)), index - first_tile * across
        top = within % height * rows
        tile[0], tile[1], tile[2], tile[3] = expert, first_slot + top, slots - top, within // height * columns

    return find_tile


def _slot_taker(threads: int, repeatable: bool) -> Function:
    """`take(next_slots, expert)` gives a thread its slot. The whole block must call it, with -1 for no expert."""
    bits = [1 << level for level in range(threads.bit_length() - 1)]

    @script
    def take_any(next_slots: ~i32, expert: i32) -> i32:
        return fetch_add(next_slots + expert, 1) if expert >= 0 else NO_SLOT

    @script
    def take_in_turn(next_slots: ~i32, expert: i32) -> i32:
        peers, lane, first = vote(expert >= 0), threadIdx.x % WARP, 0
        for bit in meta.each(bits):  # which leaves the lanes that have the same expert
            with_bit = vote(expert & bit != 0)
            peers = peers & (with_bit if expert & bit != 0 else with_bit ^ WHOLE_WARP)
        leader = lowest_bit(peers) if expert >= 0 else lane
        for warp in repeat(threads // WARP, attrs="u1").on(0):
            if warp == threadIdx.x // WARP and lane == leader and expert >= 0:
                first = fetch_add(next_slots + expert, count_bits(peers))
            syncthreads()
        first = shfl_sync(WHOLE_WARP, first, leader)
        return first + count_bits(peers & (u32(1) << cast(lane, u32)) - u32(1)) if expert >= 0 else NO_SLOT

    return take_in_turn if repeatable else take_any


class Router:
    """`count(routes, ids, pairs, experts, first)` and then, once every block has done so, `place`.

    `for_gradients`, the order repeats, and `place` also writes where each expert's slots end.
    """

    def __init__(self, problem: Problem, tile_rows: int, for_gradients: bool = False):
        self.threads = threads = next_power_of_two(problem.most_experts)
        distances = [1 << level for level in range(threads.bit_length() - 1)]
        take_slot = _slot_taker(threads, repeatable=for_gradients)

        def my_pairs(pairs: Expr):
            """`for pair in my_pairs(pairs)`, of which some are past the end."""
            blocks = cast(routing_blocks(problem, pairs), i32)
            turns = ceil_div(cast(pairs, i32), blocks * threads)
            return (repeat(turns, attrs="u4") * spatial(blocks * threads)).on(blockIdx.x * threads + threadIdx.x)

        @script
        def expert_of(ids: ~i64, pair: i32, pairs: i64, experts: i64, first: i64) -> i32:
            given = ids[pair] if pair < pairs else first + experts
            return cast(given - first, i32) if given >= first and given < first + experts else -1

        @script
        def count(routes: ~i32, ids: ~i64, pairs: i64, experts: i64, first: i64):
            found, counts = shared_tensor(i32, [threads]), part_of_routes("counts", tile_rows, routes, pairs, experts)
            found[threadIdx.x] = 0
            syncthreads()
            for pair in my_pairs(pairs):
                expert = expert_of(ids, pair, pairs, experts, first)
                if expert >= 0:
                    fetch_add(~found[expert], 1)
            syncthreads()
            if threadIdx.x < experts:
                counts[blockIdx.x * experts + threadIdx.x] = found[threadIdx.x]

        @script
        def find_starts(starts: ~i32, size: i32):
            """Entry e becomes the sum of the sizes of the threads before e, up to the total in entry `threads`."""
            starts[threadIdx.x + 1], starts[0] = size, 0
            for distance in meta.each(distances):
                syncthreads()
                size += starts[threadIdx.x + 1 - distance] if threadIdx.x >= distance else 0
                syncthreads()
                starts[threadIdx.x + 1] = size
            syncthreads()

        @script
        def describe_band(band: ~i32, tile: i32, first_slots: ~i32, first_tiles: ~i32):
            expert, words = 0, register_tensor(i32, [TILE_WORDS])
            for distance in meta.each(distances[::-1]):  # the last that starts at or before the tile
                expert += distance if first_tiles[expert + distance] <= tile else 0
            earlier_tiles = (tile - first_tiles[expert]) // _BAND_TILES * _BAND_TILES
            first_slot = first_slots[expert] + earlier_tiles * tile_rows
            slots = smaller(first_slots[expert + 1] - first_slot, i32(_BAND_TILES * tile_rows))
            words[0], words[1], words[3] = expert, first_slot, first_tiles[expert] + earlier_tiles
            words[2] = slots if tile < first_tiles[threads] else 0
            cast(band, ~WORDS[TILE_WORDS])[0] = cast(words, ~WORDS[TILE_WORDS])[0]

        @script
        def place(routes: ~i32, ids: ~i64, pairs: i64, experts: i64, first: i64, top_k: i32, ends: ~i32):
            first_slots, first_tiles = shared_tensor(i32, [threads + 1]), shared_tensor(i32, [threads + 1])
            next_slots, total, in_earlier_blocks = shared_tensor(i32, [threads]), 0, 0
            sources = part_of_routes("sources", tile_rows, routes, pairs, experts)
            slots = part_of_routes("slots", tile_rows, routes, pairs, experts)
            order = part_of_routes("order", tile_rows, routes, pairs, experts)
            counts = part_of_routes("counts", tile_rows, routes, pairs, experts)
            if threadIdx.x < experts:
                for block in repeat(cast(routing_blocks(problem, pairs), i32), attrs="u8").on(0):
                    found = counts[block * experts + threadIdx.x]
                    total += found
                    in_earlier_blocks += found if block < blockIdx.x else 0
            find_starts(first_slots, total)
            next_slots[threadIdx.x] = first_slots[threadIdx.x] + in_earlier_blocks
            find_starts(first_tiles, ceil_div(total, tile_rows))
            if for_gradients:
                if blockIdx.x == 0 and threadIdx.x < experts:
                    ends[threadIdx.x] = first_slots[threadIdx.x + 1]

            for pair in my_pairs(pairs):
                slot = take_slot(next_slots, expert_of(ids, pair, pairs, experts, first))
                if slot != NO_SLOT:
                    sources[slot], order[slot] = pair // top_k, pair
                if pair < pairs:
                    slots[pair] = slot
                if pair < most_tiles(tile_rows, pairs, experts, smaller):  # which is at most `pairs`
                    describe_band(routes + TILE_WORDS * pair, pair, first_slots, first_tiles)

        self.count, self.place = count, place
