"""What a task knows of its query rows: a record of `FIELDS` integers for each.

The query heads that share a head of keys are folded into its rows: row = query * group + head in the group.
A strip is the few rows that one tile of registers holds.
"""

from hidet.ir.expr import Expr
from hidet.lang import cast, i32, i64, meta

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.sequences import Window, span_of
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import larger, script, smaller

BATCH, HEAD, QUERY = 0, 1, 2
INDEX = 3  # among all rows, in the order of a dense tensor
MASK, SCORES = 4, 5  # offsets into the mask, and into dense scores
FIRST, END = 6, 7  # the keys that the row may see
ANY_FIRST, ANY_END = 8, 9  # in a strip's first row: the keys that any of its rows may see
ALL_FIRST, ALL_END = 10, 11  # and those that all of them may
FIELDS = 12


def position(rows: Expr, r: Expr | int) -> list[Expr]:
    """Row r's index, for `offset_at`."""
    return [rows[r * FIELDS + axis] for axis in (BATCH, HEAD, QUERY)]


def row_describer(problem: Problem, strip_rows: int):
    """A function that describes `count` rows. The last also fills up its strip, with copies that see nothing."""
    has_window = bool(problem.packed)

    @script
    def describe_strip(strip: ~i64):
        strip[ANY_FIRST], strip[ANY_END], strip[ALL_FIRST], strip[ALL_END] = i32.max_value, 0, 0, i32.max_value
        for r in range(strip_rows):
            first, end = strip[r * FIELDS + FIRST], strip[r * FIELDS + END]
            strip[ALL_FIRST], strip[ALL_END] = larger(strip[ALL_FIRST], first), smaller(strip[ALL_END], end)
            if first < end:
                strip[ANY_FIRST], strip[ANY_END] = smaller(strip[ANY_FIRST], first), larger(strip[ANY_END], end)

    @script
    def describe_rows(
        rows: ~i64,
        source: i32,
        first_row: i64,
        count: i32,
        kv_heads: i64,
        group: i64,
        queries: i64,
        keys: i64,
        spans: ~i32,
        span_strides: Strides,
        mask_strides: Strides,
        window: Window if has_window else meta.types([]),
    ):
        """`source` is the head of keys, counted through the batch."""
        for strip in range((count + strip_rows - 1) // strip_rows):
            for i in range(strip_rows):
                r = strip * strip_rows + i
                row, folded = rows + r * FIELDS, first_row + smaller(r, count - 1)
                member, query = folded % group, folded // group
                row[BATCH], row[HEAD], row[QUERY] = source // kv_heads, source % kv_heads * group + member, query
                row[INDEX] = (source * group + member) * queries + query
                row[MASK], row[SCORES] = offset_at(position(row, 0), mask_strides), row[INDEX] * keys
                row[FIRST], row[END] = 0, smaller(query + 1, keys) if problem.causal else keys
                if problem.spans:
                    span = spans + offset_at(position(row, 0), span_strides)
                    row[FIRST], row[END] = larger(span[0], 0), smaller(cast(larger(span[1], 0), i64), keys)
                if has_window:
                    row[FIRST], row[END] = span_of(cast(query, i32), cast(queries, i32), cast(keys, i32), *window)
                if r >= count or row[FIRST] >= row[END]:
                    row[FIRST], row[END] = 0, 0
            describe_strip(rows + strip * strip_rows * FIELDS)

    return describe_rows


@script
def find_keys(reach: ~i32, rows: ~i64, strips: i32, strip_rows: i32):
    """The first key that any row may see, and the one after the last."""
    reach[0], reach[1] = i32.max_value, 0
    for s in range(strips):
        strip = rows + s * strip_rows * FIELDS
        reach[0] = smaller(reach[0], cast(strip[ANY_FIRST], i32))
        reach[1] = larger(reach[1], cast(strip[ANY_END], i32))
