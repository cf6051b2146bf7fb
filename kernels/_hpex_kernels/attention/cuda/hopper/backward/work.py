"""Which tiles of keys a block takes, and which tiles of queries each of them meets."""

from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.lang import boolean, cast, i32, i64
from hidet.lang.cuda import blockIdx, gridDim

from _hpex_kernels.attention.cuda.backward.call import Call, named
from _hpex_kernels.attention.cuda.backward.layout import Layout
from _hpex_kernels.attention.cuda.order import work_finder
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.launch import PROCESSORS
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

    @classmethod
    def at(cls, fields: Expr) -> "Work":
        return cls(*(fields[i] for i in range(len(cls._fields))))


class Dealer:
    """`find(fields, number, *arguments)` fills in a block's `Work` of that number, or says that it has no more.
    `advance(fields, *arguments)` moves it on by a step.

    Causal tiles are lined up longest first, so every other round is dealt backwards, which evens out the blocks' work.
    """

    def __init__(self, layout: Layout, persistent: bool):
        self._tiles, self._persistent = layout.tiles, persistent
        tiles, find_keys = layout.tiles, work_finder(layout.problem, sweeps_queries=True)

        @script
        def find(fields: ~i32, number: i32, arguments: layout.Parameters) -> boolean:
            call, seat = named(arguments), gridDim.x - 1 - blockIdx.x if number % 2 == 1 else blockIdx.x
            index = cast(number, i64) * gridDim.x + seat
            if index >= self._count(call) or (number > 0 and not persistent):
                return False
            source, key_tile, split = 0, 0, cast(index, i32) % call.splits
            keys = [cast(index, i32) // call.splits, call.sizes.batch * call.kv_heads, ceil_div(call.keys, tiles.keys)]
            find_keys(~source, ~key_tile, *keys, call.group * call.queries)
            fields[0], fields[1] = source // call.kv_heads, source % call.kv_heads
            fields[2], fields[3] = key_tile * tiles.keys, split

            # The splits take equal runs of the group's tiles that see these keys.
            first_tile = layout.first_tile(fields[2])
            seeing = larger(layout.tiles_a_head(call) - first_tile, 0)
            run = ceil_div(call.group * seeing, call.splits)
            fields[4] = smaller(run, larger(call.group * seeing - split * run, 0))
            fields[5] = fields[1] * call.group + split * run // larger(seeing, 1)
            fields[6] = first_tile + split * run % larger(seeing, 1)
            return True

        @script
        def advance(fields: ~i32, arguments: layout.Parameters):
            fields[6] += 1
            if fields[6] == layout.tiles_a_head(named(arguments)):
                fields[5] += 1
                fields[6] = layout.first_tile(Work.at(fields).first_key)

        self.find, self.advance = find, advance

    def _count(self, call: Call) -> Expr:
        return self._tiles.key_tiles(call.sizes) * call.splits

    def blocks(self, call: Call) -> Expr:
        return smaller(self._count(call), PROCESSORS) if self._persistent else self._count(call)
