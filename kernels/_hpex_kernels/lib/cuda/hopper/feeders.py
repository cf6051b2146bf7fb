"""The producer's side of a `MainLoop`. Each `feed` sends one tile's stages, and returns the next tile's turn."""

from hidet.ir.func import Function
from hidet.lang import boolean, i32, i64, register_tensor, u8, u32

from _hpex_kernels.lib.cuda.hopper.main_loop import MainLoop
from _hpex_kernels.lib.cuda.hopper.roles import proxy_fence
from _hpex_kernels.lib.cuda.operand import Gather
from _hpex_kernels.lib.cuda.tile_copy import commit_copies, wait_for_copies
from _hpex_kernels.lib.script import script
from _hpex_kernels.lib.tiling import WARPGROUP

GATHERING_WRITERS = WARPGROUP + 1
"""Every thread publishes its share of A, and one claims B."""


def feeder(loop: MainLoop) -> Function:
    """For one thread. The product takes `depth` terms, from the `first`."""
    pipe, stage_bytes = loop.pipe, loop.a.tile.bytes + loop.b.tile.bytes

    @script
    def feed(
        turn: u32, first: i32, depth: i64, a_map: ~u8, a_distance: i64, top: i32, b_map: ~u8, b_distance: i64, left: i32
    ) -> u32:
        for step in loop.steps(depth):
            term = first + step * loop.stage_terms
            pipe.claim(turn, stage_bytes)
            loop.a.load(pipe.place(turn), a_map, pipe.filled(turn), a_distance, top, term)
            loop.b.load(loop.b_place(turn), b_map, pipe.filled(turn), b_distance, left, term)
            turn += u32(1)
        return turn

    return feed


def gathering_feeder(loop: MainLoop) -> Function:
    """For the whole warpgroup, as TMA cannot gather. Row r is row `ids[r]` of `a`, and zeros follow the last of `rows`.

    B has two parts, from two matrices, which the thread that `leads` loads. A stage is published only once the next
    has a slot, and consumers hold on to the one before, so the pipe needs at least three.
    """
    pipe, gather, b_bytes = loop.pipe, Gather(loop.a.operand, loop.a.tile, WARPGROUP), loop.b.tile.bytes

    @script
    def feed(
        turn: u32,
        depth: i64,
        a: loop.a.tile.pointer,
        a_stride: i64,
        ids: ~i32,
        rows: i32,
        b_map: ~u8,
        first_distance: i64,
        second_distance: i64,
        left: i32,
        leads: boolean,
    ) -> u32:
        held_ids = register_tensor(i32, [gather.count])
        gather.look_up(held_ids, ids, rows)
        for step in loop.steps(depth):
            term = step * loop.stage_terms
            if leads:
                pipe.claim(turn, b_bytes)
                loop.b.load(loop.b_place(turn), b_map, pipe.filled(turn), first_distance, left, term)
                loop.b.load(loop.b_place(turn) + b_bytes // 2, b_map, pipe.filled(turn), second_distance, left, term)
            pipe.await_free(turn)
            gather.fetch(pipe.place(turn), a, a_stride, rows, term, depth, ids, held_ids)
            commit_copies()
            if step > 0:
                wait_for_copies(1)
                proxy_fence()
                pipe.publish(turn - u32(1))
            turn += u32(1)
        wait_for_copies(0)
        proxy_fence()
        pipe.publish(turn - u32(1))
        return turn

    return feed
