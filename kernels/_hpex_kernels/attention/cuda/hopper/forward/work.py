"""The dealer, which finds the block's tiles of queries and the keys that each of them sees."""

from collections.abc import Sequence
from typing import NamedTuple

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.ir.mapping import TaskMapping
from hidet.lang import boolean, cast, f32, i32, i64, meta, register_tensor, repeat, spatial, u16
from hidet.lang.cuda import syncwarp

from _hpex_kernels.attention.cuda.hopper.order import blocks_for, tile_finder
from _hpex_kernels.attention.cuda.hopper.work_pipe import WorkPipe, agreed
from _hpex_kernels.attention.cuda.hopper.zeros import zero_chunk
from _hpex_kernels.attention.cuda.softmax import NO_TOP
from _hpex_kernels.attention.cuda.spans import core_finder, span_reader
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.problem import Problem, Sizes
from _hpex_kernels.kernel import ITEM_BYTES, ceil_div
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import CHUNK, shared_at
from _hpex_kernels.lib.cuda.warp_tile import LANE
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, smaller

SizeTypes = meta.types([i32] * len(Sizes._fields))


class Work(NamedTuple):
    """With spans, its annex holds those of its queries."""

    sequence: Expr
    head: Expr
    kv_head: Expr
    first_query: Expr
    steps: Expr
    """Tiles of keys in sight. There is at least one."""
    core_end: Expr
    core_first: Expr | int = 0
    """Every query sees the keys between these two."""
    first_key: Expr | int = 0
    """With spans, the last step ends with the last key in sight, so the first may even start before key 0."""
    strays: Expr | int = 0
    """How many keys of the first step come before the first in sight."""

    @classmethod
    def size(cls, problem: Problem) -> int:
        return len(cls._fields) - (0 if problem.spans else len(cls._field_defaults))

    @classmethod
    def at(cls, fields: Expr, problem: Problem) -> "Work":
        return cls(*(fields[i] for i in range(cls.size(problem))))


def blocks(tiles: HopperTiles, sizes: Sequence[Expr]) -> Expr:
    batch, kv_heads, group, queries, _ = sizes
    return blocks_for(batch * kv_heads * group * ceil_div(queries, tiles.rows), tiles.persistent, tiles.shifts)


def _finder(problem: Problem, tiles: HopperTiles) -> Function:
    find_tile = tile_finder(problem, tiles.persistent, tiles.shifts)

    @script
    def find(fields: ~i32, number: i32, sizes: SizeTypes) -> boolean:
        """Fills in the block's work of that number, as it would be without spans, or says that it has no more."""
        batch, kv_heads, group, queries, keys = sizes
        source, member, tile, head_tiles = 0, 0, 0, ceil_div(queries, tiles.rows)
        if not find_tile(~source, ~member, ~tile, number, batch * kv_heads, group, head_tiles, keys, queries <= keys):
            return False
        kv_head, first_query, end, core_end = source % kv_heads, tile * tiles.rows, keys, keys
        if problem.causal:
            end = smaller(end, smaller(queries, first_query + tiles.rows))
            core_end = smaller(keys, first_query + 1)
        fields[0], fields[1], fields[2] = source // kv_heads, kv_head * group + member, kv_head
        fields[3], fields[4], fields[5] = first_query, ceil_div(end, tiles.keys), core_end
        return True

    return find


def _narrower(tiles: HopperTiles) -> Function:
    read_spans, find_core = span_reader(tiles.rows), core_finder(tiles.rows)

    @script
    def narrow(fields: ~i32, annex: i32, spans: ~i32, stride: i64, rows: i32, keys: i32) -> boolean:
        """Cuts the work down to its spans, and says whether any is left."""
        first, end = 0, 0
        read_spans(shared_at(annex, i32), ~first, ~end, spans, stride, rows, keys)
        first, end = agreed(first), agreed(end)
        if first >= end:
            return False
        steps = ceil_div(end - first, tiles.keys)
        first_key = end - steps * tiles.keys
        strays = first - first_key if first > 0 else 0  # the copy engine gives zeros before key 0
        fields[4], fields[7], fields[8] = steps, first_key, strays
        syncwarp()
        find_core(~fields[6], ~fields[5], annex)
        return True

    return narrow


def _by_lane(count: int) -> TaskMapping:
    """Not unrolled, as the dealer has few registers."""
    return repeat(count // WARP, attrs="u1") * spatial(WARP)


def _blank_writers(problem: Problem, tiles: HopperTiles) -> tuple[Function, Function]:
    lanes = CHUNK // ITEM_BYTES[problem.dtype]
    row_chunks = problem.value_head // lanes

    @script
    def write_blanks(out: ~u16, stride: i64, rows: i32):
        """The output of a tile whose queries see nothing."""
        for chunk in _by_lane(tiles.rows * row_chunks).on(LANE):
            if chunk < rows * row_chunks:
                zero_chunk(out + chunk // row_chunks * stride + chunk % row_chunks * lanes)

    @script
    def keep_blanks(kept: ~f32, rows: i32):
        for row in _by_lane(tiles.rows).on(LANE):
            if row < rows:
                kept[2 * row], kept[2 * row + 1] = NO_TOP, 0.0

    return write_blanks, keep_blanks


def dealer_loop(problem: Problem, tiles: HopperTiles, works: WorkPipe) -> Function:
    find, narrow = _finder(problem, tiles), _narrower(tiles)
    write_blanks, keep_blanks = _blank_writers(problem, tiles)

    @script
    def deal(spans: ~i32, span_strides: Strides, out: ~u16, out_strides: Strides, kept: ~f32, sizes: SizeTypes):
        _, kv_heads, group, queries, keys = sizes
        fields, found, posted = register_tensor(i32, [Work.size(problem)]), 0, 0
        work = Work.at(fields, problem)
        while find(fields, found, *sizes):
            works.reserve(posted)
            sees_keys = True
            if problem.spans:
                own, rows = (
                    [work.sequence, work.head, work.first_query],
                    smaller(queries - work.first_query, tiles.rows),
                )
                own_spans = spans + offset_at(own, span_strides)
                sees_keys = narrow(fields, works.annex(posted), own_spans, span_strides[2], rows, keys)
                if not sees_keys:
                    write_blanks(out + offset_at(own, out_strides), out_strides[2], rows)
                    if problem.keeps == "statistics":
                        head_row = (cast(work.sequence, i64) * kv_heads * group + work.head) * queries
                        keep_blanks(kept + 2 * (head_row + work.first_query), rows)
            if sees_keys:
                works.post(fields, posted)
                posted += 1
            found += 1
        works.close(posted)

    return deal
