"""Keys that several blocks share: each block's share of them, and the stage that merges what the blocks found.

`partials` is `[batch, heads, queries, splits, partial_floats]`.
"""

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, spatial
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.attention.cuda.parts import MERGED, QUAD, TOP, TOTAL, finisher, merger, part_width
from _hpex_kernels.attention.cuda.softmax import normalizer
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.sequences import EXTENT, FIRST_QUERY, QUERIES, Sequences
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.fp8 import elements_of
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import Named, script, smaller

_THREADS = 128


def share_of(keys: Expr, step_keys: int, split: Expr, splits: Expr) -> tuple[Expr, Expr]:
    """A split's first key, and how many it has. With more splits than steps, the last ones' counts are not positive."""
    steps = ceil_div(keys, step_keys)
    first_key = (split * (steps // splits) + smaller(split, steps % splits)) * step_keys
    my_steps = steps // splits + if_then_else(split < steps % splits, 1, 0)
    return first_key, smaller(my_steps * step_keys, keys - first_key)


def merge_stage(problem: Problem, target: Target, lanes: int) -> Function:
    """So many `lanes` divide the splits of each quad of channels."""
    scaled, keeps_statistics = Parameters(problem), problem.keeps == "statistics"
    quads, block_quads = part_width(problem) // QUAD, _THREADS // lanes
    merge, finish = merger(problem, part_width(problem), problem.partial_floats, lanes), finisher(problem, target)
    sequences = Sequences(problem)

    @script
    def merge_splits(
        out: elements_of(problem.out_dtype, QUAD, target).pointer,
        kept: Named(kept=~f32) if keeps_statistics else Named(),
        partials: ~f32,
        packed: sequences.Queries,
        scale_pointers: scaled.Pointers,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        out_strides: Strides,
        splits: i64,
        layout: sequences.Tokens,
        scale_numbers: scaled.Numbers,
    ):
        attrs.cuda.grid_dim = if_then_else(
            splits > 1, ceil_div(batch * kv_heads * group * queries * quads, block_quads), 0
        )
        attrs.cuda.block_dim = _THREADS
        tokens, heads = cast(queries, i32), cast(kv_heads * group, i32)
        quad, lane = spatial(block_quads, lanes).map(threadIdx.x)
        task, rows = blockIdx.x * block_quads + quad, cast(batch, i32) * heads * tokens
        row, channel = task // quads, task % quads * QUAD
        merged = register_tensor(f32, MERGED)
        # Threads past the last row must still join the shuffles.
        merge(merged, partials + smaller(row, rows - 1) * splits * problem.partial_floats, splits, channel)
        if lane == 0 and row < rows:
            sequence, head, extent = row // tokens // heads, row // tokens % heads, register_tensor(i32, EXTENT)
            sequences.locate_queries(extent, sequence, tokens, *packed, *layout)
            if row % tokens < extent[QUERIES]:  # no block wrote the parts of the other rows
                token = extent[FIRST_QUERY] + row % tokens
                if keeps_statistics:
                    statistics = kept[0] + 2 * row
                    if sequences.are_packed:
                        statistics = kept[0] + 2 * (head * layout[0] + token)
                    if channel == 0:
                        statistics[0], statistics[1] = merged[TOP], normalizer(merged[TOTAL])
                ending = scales_of(scale_pointers, scale_numbers).ending
                finish(out + offset_at([sequence, head, token], out_strides), channel, merged, *ending)

    return merge_splits
