"""The dealer, which finds the block's tiles of keys and the tiles of queries that each of them meets."""

from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import boolean, i32, register_tensor

from _hpex_kernels.attention.cuda.backward.call import Call, named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.hopper.order import blocks_for, tile_finder
from _hpex_kernels.attention.cuda.hopper.work_pipe import WorkPipe
from _hpex_kernels.attention.hopper_schedule import HopperSweep
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cuda.reduce import WARP, reduce_lanes
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.script import larger, script, smaller


class Work(NamedTuple):
    sequence: Expr
    kv_head: Expr
    first_key: Expr
    split: Expr
    steps: Expr
    """Tiles of queries to meet. There may be none."""
    head: Expr
    tile: Expr
    """These two name the next of them."""
    first_tile: Expr
    end_tile: Expr
    """In each head, those that see the keys lie between these two."""

    @classmethod
    def at(cls, fields: Expr) -> "Work":
        return cls(*(fields[i] for i in range(len(cls._fields))))


def blocks(sweep: HopperSweep, call: Call) -> Expr:
    return blocks_for(sweep.tiles.key_tiles(call.sizes) * call.splits, sweep.persistent)


def advancer(layout: Layout) -> Function:
    @script
    def advance(fields: ~i32, arguments: layout.Parameters):
        """Moves the work on by a step. Without spans, the bounds need no registers."""
        work = Work.at(fields)
        fields[6] += 1
        if work.tile == (work.end_tile if layout.problem.spans else layout.tiles_a_head(named(arguments))):
            fields[5] += 1
            fields[6] = work.first_tile if layout.problem.spans else layout.first_tile(work.first_key)

    return advance


def _narrower(layout: Layout) -> Function:
    least, greatest = reduce_lanes(smaller, WARP, i32), reduce_lanes(larger, WARP, i32)

    @script
    def narrow(fields: ~i32, arguments: layout.Parameters):
        """Cuts the work down to the tiles from the first to the last whose hull holds one of its keys."""
        call, work = named(arguments), Work.at(fields)
        tiles, first, end, index = work.end_tile, work.end_tile, 0, LANE
        hulls = layout.hull(call, layout.query_tile(call, work.sequence, work.kv_head * call.group, 0))
        count = tiles if call.spans.strides[1] == 0 else tiles * call.group  # the heads mostly share their spans
        while index < count:
            hull_first, hull_end = hulls[2 * index], hulls[2 * index + 1]
            if hull_first < work.first_key + layout.tiles.keys and work.first_key < hull_end:
                first, end = smaller(first, index % tiles), larger(end, index % tiles + 1)
            index += WARP
        fields[7], fields[8] = least(first), greatest(end)

    return narrow


def _finder(layout: Layout, persistent: bool) -> Function:
    tiles, narrow = layout.tiles, _narrower(layout)
    find_tile = tile_finder(layout.problem, persistent, sweeps_queries=True)

    @script
    def find(fields: ~i32, number: i32, arguments: layout.Parameters) -> boolean:
        """Fills in the block's work of that number, or says that it has no more."""
        call, work, source, split, key_tile = named(arguments), Work.at(fields), 0, 0, 0
        counts = [call.sizes.batch * call.kv_heads, call.splits, ceil_div(call.keys, tiles.keys)]
        if not find_tile(
            ~source, ~split, ~key_tile, number, *counts, call.group * call.queries, call.queries == call.keys
        ):
            return False
        fields[0], fields[1] = source // call.kv_heads, source % call.kv_heads
        fields[2], fields[3] = key_tile * tiles.keys, split
        fields[7], fields[8] = layout.first_tile(work.first_key), layout.tiles_a_head(call)
        if layout.problem.spans:
            narrow(fields, *arguments)

        # The splits take equal runs of the group's tiles that see these keys.
        seeing = larger(work.end_tile - work.first_tile, 0)
        run = ceil_div(call.group * seeing, call.splits)
        fields[4] = smaller(run, larger(call.group * seeing - split * run, 0))
        fields[5] = work.kv_head * call.group + split * run // larger(seeing, 1)
        fields[6] = work.first_tile + split * run % larger(seeing, 1)
        return True

    return find


def dealer_loop(layout: Layout, persistent: bool, works: WorkPipe) -> Function:
    find = _finder(layout, persistent)

    @script
    def deal(arguments: layout.Parameters):
        fields, number = register_tensor(i32, [len(Work._fields)]), 0
        while find(fields, number, *arguments):
            works.reserve(number)
            works.post(fields, number)
            number += 1
        works.close(number)

    return deal
