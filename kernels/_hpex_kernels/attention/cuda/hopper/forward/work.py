"""Which tiles of queries a block takes. The producer and the consumers each work it out, and so need not tell."""

from collections.abc import Sequence
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.lang import boolean, cast, i32, i64, meta
from hidet.lang.cuda import blockIdx, gridDim

from _hpex_kernels.attention.cuda.order import work_finder
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.launch import PROCESSORS
from _hpex_kernels.lib.script import script, smaller

SizeTypes = meta.types([i32] * len(Sizes._fields))


class Work(NamedTuple):
    sequence: Expr
    head: Expr
    kv_head: Expr
    first_query: Expr
    steps: Expr
    """Tiles of keys in sight."""

    @classmethod
    def at(cls, fields: Expr) -> "Work":
        return cls(*(fields[i] for i in range(len(cls._fields))))


class Dealer:
    """`find(fields, number, *sizes)` fills in a block's `Work` of that number, or says that it has no more.

    Blocks that run together take neighbouring tiles, and so share their keys in L2. A head's causal tiles are lined up
    longest, shortest, second longest and so on, and are dealt out two at a time, which gives every block equal work.
    """

    def __init__(self, problem: Problem, tiles: HopperTiles):
        self._tiles, self._hand = tiles, 2 if problem.causal and tiles.persistent else 1
        hand, find_for_one_block = self._hand, work_finder(problem)

        @script
        def find(fields: ~i32, number: i32, sizes: SizeTypes) -> boolean:
            batch, kv_heads, group, queries, keys = sizes
            head_tiles = ceil_div(queries, tiles.rows)
            index = (cast(number // hand, i64) * gridDim.x + blockIdx.x) * hand + number % hand
            if index >= batch * kv_heads * group * head_tiles:
                return False
            source, member, tile = 0, 0, 0
            if tiles.persistent:
                head, tile = cast(index, i32) // head_tiles, cast(index, i32) % head_tiles
                source, member = head // group, head % group
                if problem.causal:
                    tile = tile // 2 if tile % 2 == 1 else head_tiles - 1 - tile // 2
            else:
                find_for_one_block(~source, ~tile, blockIdx.x // group, batch * kv_heads, head_tiles, keys)
                member = blockIdx.x % group
            kv_head, first_query, end = source % kv_heads, tile * tiles.rows, keys
            if problem.causal:
                end = smaller(end, smaller(queries, first_query + tiles.rows))
            fields[0], fields[1], fields[2] = source // kv_heads, kv_head * group + member, kv_head
            fields[3], fields[4] = first_query, ceil_div(end, tiles.keys)
            return True

        self.find = find

    def blocks(self, sizes: Sequence[Expr]) -> Expr:
        batch, kv_heads, group, queries, _ = sizes
        count = batch * kv_heads * group * ceil_div(queries, self._tiles.rows)
        return smaller(ceil_div(count, self._hand), PROCESSORS) if self._tiles.persistent else count
