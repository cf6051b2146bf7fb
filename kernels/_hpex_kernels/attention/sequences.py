"""Finds one sequence of a batch, and for a `packed` problem its pages and windows, on every target.

Only the device knows a packed problem's integers, so each is clamped to what exists.
"""

from collections.abc import Sequence

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64, meta, u64

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.lib.script import Named, larger, script, smaller

FIRST_QUERY, QUERIES, FIRST_KEY, KEYS = range(4)
EXTENT = [4]
"""The shape of the integers that say where a sequence lies."""

Window = meta.types([i32, i32])
"""How many keys a query sees before its own position, and after it."""


def _clamped(value: Expr, least: Expr | int, most: Expr) -> Expr:
    return smaller(larger(value, least), most)


@script
def _read_range(found: ~i32, boundaries: ~i32, tokens: i32):
    first = _clamped(boundaries[0], 0, tokens)
    found[0], found[1] = first, _clamped(boundaries[1], first, tokens) - first


def span_of(query: Expr, queries: Expr, keys: Expr, left: Expr, right: Expr) -> list[Expr]:
    """A query's first key, and the one after its last. The last query stands at the last key."""
    position = query + keys - queries
    return [larger(position - left, 0), larger(position + 1 + smaller(right, queries - 1 - query), 0)]


def page_at(table: Expr, index: Expr, pages: Expr) -> Expr:
    return cast(_clamped(table[index], 0, pages - 1), i64)


class Sequences:
    """`locate(extent, sequence, queries, keys, *pointers, *numbers)` takes the program's own parameters."""

    def __init__(self, problem: Problem):
        self.are_packed, self.are_paged = are_packed, are_paged = bool(problem.packed), problem.packed == "pages"
        pointers = dict.fromkeys(["cu_seq_q", "cu_seq_k", "seqused_k", "block_table"] * are_packed, ~i32)
        numbers = dict.fromkeys(["tokens", "left", "right", "pages", "page_size", "table_stride"] * are_packed, i64)
        self.Pointers, self.Numbers = Named(**pointers), Named(**numbers)
        self.Queries = Named(cu_seq_q=~i32) if are_packed else Named()
        self.Tokens = Named(tokens=i64) if are_packed else Named()

        @script
        def locate_queries(extent: ~i32, sequence: i32, queries: i32, boundaries: self.Queries, tokens: self.Tokens):
            extent[FIRST_QUERY], extent[QUERIES] = 0, queries
            if are_packed:
                _read_range(extent + FIRST_QUERY, boundaries[0] + sequence, tokens[0])
                extent[QUERIES] = smaller(extent[QUERIES], queries)

        @script
        def locate(extent: ~i32, sequence: i32, queries: i32, keys: i32, given: self.Pointers, sizes: self.Numbers):
            locate_queries(extent, sequence, queries, *given[:1], *sizes[:1])
            extent[FIRST_KEY], extent[KEYS] = 0, keys
            if are_packed:
                if not are_paged:
                    _read_range(extent + FIRST_KEY, given[1] + sequence, keys)
                if cast(given[2], u64) != 0:
                    extent[KEYS] = _clamped(given[2][sequence], 0, extent[KEYS])

        self.locate, self.locate_queries = locate, locate_queries

    def all_tokens(self, queries: Expr, numbers: Sequence[Expr]) -> Expr:
        """The length of q's axis of tokens."""
        return numbers[0] if self.are_packed else queries

    def window(self, numbers: Sequence[Expr]) -> list[Expr]:
        return [cast(number, i32) for number in numbers[1:3]]

    def paging(self, sequence: Expr, pointers: Sequence[Expr], numbers: Sequence[Expr]) -> list[Expr]:
        """The sequence's row of the table, the number of pages, and their size. Without pages, nothing."""
        if not self.are_paged:
            return []
        pages, page_size, table_stride = numbers[3:]
        return [pointers[3] + sequence * table_stride, cast(pages, i32), cast(page_size, i32)]

    def start_of_keys(self, sequence: Expr, kv_head: Expr, key: Expr) -> list[Expr | int]:
        """An index for `offset_at`. With pages it leads only to the head."""
        return [0, kv_head, 0] if self.are_paged else [sequence, kv_head, key]
