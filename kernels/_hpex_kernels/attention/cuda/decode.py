"""Attention for few queries. The rows that share a head of keys share a tile, and the keys are divided instead:
among `splits` blocks, and within a block among its warps. A second stage merges the blocks' partial results.

A packed problem may have many queries too. Its tiles are then taller, and the warps divide their rows.
"""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, repeat, spatial
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.attention.cuda.masks import hull_finder
from _hpex_kernels.attention.cuda.parts import MERGED, QUAD, TOP, TOTAL, finisher, floats, merger, part_width
from _hpex_kernels.attention.cuda.softmax import normalizer
from _hpex_kernels.attention.cuda.splits import merge_stage, share_of
from _hpex_kernels.attention.cuda.sweep import QUERY_START, Sweep
from _hpex_kernels.attention.cuda_schedule import Tiles
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.sequences import EXTENT, FIRST_KEY, FIRST_QUERY, KEYS, QUERIES, Sequences, span_of
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.shared_tile import shared_at
from _hpex_kernels.lib.cuda.tile_copy import gatherer
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import larger, script, smaller, unrolled

_MERGE_LANES = 8  # there are few rows, and many splits of each

Packing = meta.types([i32, i32, i64, i64])
"""A tile's first row, the number of queries, and a tensor's strides of heads and of tokens."""


def _packed_offset(row: Expr, first_row: Expr, queries: Expr, head_stride: Expr, token_stride: Expr) -> Expr:
    """From the group's first head to a row of the tile. Rows run through the queries of one head after another."""
    return (first_row + row) // queries * head_stride + (first_row + row) % queries * token_stride


def _rows_of(tensor: Expr, strides: list[Expr], first_key: Expr, paging: list[Expr]) -> list[Expr]:
    """Keys or values, as a sweep takes them."""
    return [tensor, first_key, strides[0], strides[2], *paging] if paging else [tensor, strides[2]]


def _part_stager(sweep: Sweep) -> Function:
    """Puts each warp's result in shared memory, as `[warps, rows, part_floats]`."""
    tiles, outputs, pairs = sweep.tiles, sweep.outputs, Elements("float32", 2)

    @script
    def stage_parts(sums: outputs.type, tops: ~f32, totals: ~f32):
        for r in unrolled(outputs.lane_rows):
            row = sweep.key_warp * tiles.rows + sweep.warp_row + outputs.row(r)
            part = shared_at(0, f32) + row * tiles.part_floats
            for pair in unrolled(outputs.lane_columns // 2):
                pairs.store(part + outputs.column(2 * pair), ~sums[r, 2 * pair])
            if LANE_COLUMN == 0:
                part[tiles.values], part[tiles.values + 1] = tops[r], totals[r]
        syncthreads()

    return stage_parts


def _result_writer(sweep: Sweep) -> Function:
    """Merges the warps' results, into the output if the block saw every key, and otherwise into `partials`."""
    problem, tiles, width = sweep.problem, sweep.tiles, part_width(sweep.problem)
    merge, finish = (
        merger(problem, tiles.values, tiles.rows * tiles.part_floats, lanes=1),
        finisher(problem, sweep.target),
    )
    quads = tiles.values // QUAD
    tasks = repeat(ceil_div(tiles.rows * quads, tiles.threads), attrs="u1") * spatial(tiles.threads)

    @script
    def write_result(
        out: sweep.out_pointer,
        packing: Packing,
        kept: ~f32,
        all_tokens: i64,
        partials: ~f32,
        most_queries: i64,
        splits: i64,
        rows: i32,
        first_channel: i32,
        ending: Parameters(problem).Ending,
    ):
        merged = register_tensor(f32, MERGED)
        for task in tasks.on(threadIdx.x):
            row, column = task // quads, task % quads * QUAD
            channel = first_channel + column
            if row < rows and channel < problem.value_head:
                merge(merged, shared_at(0, f32) + row * tiles.part_floats, tiles.key_warps, column)
                if splits == 1:
                    finish(out + _packed_offset(row, *packing), channel, merged, *ending)
                    if problem.keeps == "statistics":
                        if channel == 0:
                            statistics = kept + 2 * _packed_offset(row, *packing[:2], all_tokens, 1)
                            statistics[0], statistics[1] = merged[TOP], normalizer(merged[TOTAL])
                else:
                    index = _packed_offset(row, *packing[:2], most_queries, 1)
                    part = partials + index * splits * problem.partial_floats
                    floats.store(part + channel, merged)
                    if channel == 0:
                        part[width], part[width + 1] = merged[TOP], merged[TOTAL]

    return write_result


def build(problem: Problem, tiles: Tiles, target: Target):
    sweep, slices, scaled = Sweep(problem, tiles, target, stages_mask=False), tiles.slices(problem), Parameters(problem)
    load_queries = gatherer(sweep.queries, tiles.threads, problem.aligned, _packed_offset, Packing)
    stage_parts, write_result, lane_rows = _part_stager(sweep), _result_writer(sweep), sweep.outputs.lane_rows
    is_masked, find_hull = bool(problem.mask), hull_finder(problem)
    sequences = Sequences(problem)

    @script
    def attention_decode(
        q: sweep.pointer,
        k: sweep.pointer,
        v: sweep.pointer,
        mask: sweep.mask.pointer,
        out: sweep.out_pointer,
        kept: ~f32,
        partials: ~f32,
        packed: sequences.Pointers,
        sinks: scaled.Sinks,
        scale_pointers: scaled.Pointers,
        batch: i64,
        kv_heads: i64,
        group: i64,
        queries: i64,
        keys: i64,
        q_strides: Strides,
        k_strides: Strides,
        v_strides: Strides,
        mask_strides: Strides,
        out_strides: Strides,
        scale: f32,
        splits: i64,
        layout: sequences.Numbers,
        cap: scaled.Cap,
        scale_numbers: scaled.Numbers,
    ):
        attrs.cuda.grid_dim = batch * kv_heads * splits * ceil_div(group * queries, tiles.rows) * slices
        attrs.cuda.block_dim = tiles.threads
        attrs.cuda.min_blocks = tiles.blocks_by_registers
        attrs.cuda.dynamic_smem_bytes = tiles.decode_bytes(problem)
        # Blocks that read the same keys are neighbours.
        parts, row_tiles = cast(splits, i32), ceil_div(cast(group * queries, i32), tiles.rows)
        index, first_channel = blockIdx.x // slices, blockIdx.x % slices * tiles.values
        source, split, first_row = (
            index // row_tiles // parts,
            index // row_tiles % parts,
            index % row_tiles * tiles.rows,
        )
        sequence, kv_head = source // cast(kv_heads, i32), source % cast(kv_heads, i32)
        extent = register_tensor(i32, EXTENT)
        sequences.locate(extent, sequence, queries, keys, *packed, *layout)
        tokens, channels = extent[QUERIES], sweep.channels_from(first_channel)
        rows = smaller(cast(group, i32) * tokens - first_row, tiles.rows)
        if rows <= 0:
            return

        own, packing = [sequence, kv_head * group, extent[FIRST_QUERY]], [first_row, tokens]
        load_queries(QUERY_START, q + offset_at(own, q_strides), rows, problem.head, *packing, *q_strides[1:])

        first_key, end = 0, extent[KEYS]
        if is_masked:
            if (mask_strides[1] | mask_strides[2]) == 0:  # as with padding, or a cache that is not full
                find_hull(~first_key, ~end, mask + sequence * mask_strides[0], keys)
        if sequences.are_packed:
            first_query, last_query = first_row % tokens, first_row % tokens + rows - 1
            if last_query >= tokens:  # the tile goes on to another head
                first_query, last_query = 0, tokens - 1
            first_key = span_of(first_query, tokens, extent[KEYS], *sequences.window(layout))[0]
            end = span_of(last_query, tokens, extent[KEYS], *sequences.window(layout))[1]
        skipped, seen = share_of(larger(end - first_key, 0), tiles.keys, split, parts)
        first_key += skipped

        mask_rows = register_tensor(i64, [lane_rows])
        firsts, ends = register_tensor(i32, [lane_rows]), register_tensor(i32, [lane_rows])
        sums = register_tensor(f32, sweep.outputs.shape)
        tops, totals = register_tensor(f32, [lane_rows]), register_tensor(f32, [lane_rows])
        for r in unrolled(lane_rows):
            row = smaller(sweep.warp_row + sweep.scores.row(r), rows - 1)  # rows past the last repeat it
            if sequences.are_packed:
                span = span_of((first_row + row) % tokens, tokens, extent[KEYS], *sequences.window(layout))
                firsts[r], ends[r] = span[0] - first_key, span[1] - first_key
            else:
                mask_rows[r] = _packed_offset(row, *packing, *mask_strides[1:])
            if problem.sinks:
                sink = sinks[0][own[1] + (first_row + row) // tokens]
                sweep.softmax.start_with(tops, totals, r, sink, split == 0 and sweep.key_warp == 0)

        state, paging = [sums, tops, totals], sequences.paging(sequence, packed, layout)
        shared = sequences.start_of_keys(sequence, kv_head, extent[FIRST_KEY] + first_key)
        key_rows = _rows_of(k + offset_at(shared, k_strides), k_strides, first_key, paging)
        value_rows = _rows_of(v + offset_at(shared, v_strides) + first_channel, v_strides, first_key, paging)
        scales = scales_of(scale_pointers, scale_numbers)
        sizes = [channels, seen, 0, scales.of_logits(scale)]
        if sequences.are_packed:
            sweep.run(*state, *key_rows, *value_rows, *sizes, *cap, firsts, ends)
        else:
            paired = sweep.mask.has_aligned_pairs(mask, mask_strides)
            masking = [mask + offset_at(own, mask_strides) + first_key, mask_rows, paired]
            sweep.run(*state, *key_rows, *value_rows, *sizes, *cap, *masking)

        stage_parts(*state)
        all_tokens = sequences.all_tokens(queries, layout)
        statistics = [kept + 2 * (own[1] * all_tokens + own[2]), all_tokens]
        part = partials + (source * group * queries * splits + split) * problem.partial_floats
        result = [part, queries, splits, rows, first_channel]
        write_result(
            out + offset_at(own, out_strides), *packing, *out_strides[1:], *statistics, *result, *scales.ending
        )

    return [attention_decode, merge_stage(problem, target, _MERGE_LANES)]
