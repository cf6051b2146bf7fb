"""Attention for few queries. The rows that share a head of keys share a tile, and the keys are divided instead:
among `splits` blocks, and within a block among its warps. A second stage merges the blocks' partial results."""

from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, repeat, spatial
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.attention.cuda.masks import hull_finder
from _hpex_kernels.attention.cuda.parts import MERGED, QUAD, TOP, TOTAL, finisher, floats, merger, part_width
from _hpex_kernels.attention.cuda.splits import merge_stage, share_of
from _hpex_kernels.attention.cuda.sweep import QUERY_START, Sweep
from _hpex_kernels.attention.cuda_schedule import Tiles
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.shared_tile import shared_at
from _hpex_kernels.lib.cuda.tile_copy import gatherer
from _hpex_kernels.lib.cuda.warp_tile import LANE_COLUMN
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import script, smaller, unrolled

_MERGE_LANES = 8  # there are few rows, and many splits of each

Packing = meta.types([i32, i32, i64, i64])
"""A tile's first row, the number of queries, and a tensor's strides of heads and of tokens."""


def _packed_offset(row: Expr, first_row: Expr, queries: Expr, head_stride: Expr, token_stride: Expr) -> Expr:
    """From the group's first head to a row of the tile. Rows run through the queries of one head after another."""
    return (first_row + row) // queries * head_stride + (first_row + row) % queries * token_stride


def _part_stager(sweep: Sweep) -> Function:
    """Puts each warp's result in shared memory, as `[warps, rows, part_floats]`."""
    tiles, outputs, pairs = sweep.tiles, sweep.outputs, Elements("float32", 2)

    @script
    def stage_parts(sums: outputs.type, tops: ~f32, totals: ~f32):
        for r in unrolled(outputs.lane_rows):
            part = shared_at(0, f32) + (sweep.key_warp * tiles.rows + outputs.row(r)) * tiles.part_floats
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
        partials: ~f32,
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
                else:
                    part = partials + row * splits * problem.partial_floats
                    floats.store(part + channel, merged)
                    if channel == 0:
                        part[width], part[width + 1] = merged[TOP], merged[TOTAL]

    return write_result


def build(problem: Problem, tiles: Tiles, target: Target):
    sweep, slices, scaled = Sweep(problem, tiles, target, stages_mask=False), tiles.slices(problem), Parameters(problem)
    load_queries = gatherer(sweep.queries, tiles.threads, problem.aligned, _packed_offset, Packing)
    stage_parts, write_result, lane_rows = _part_stager(sweep), _result_writer(sweep), sweep.outputs.lane_rows
    is_masked, find_hull = bool(problem.mask), hull_finder(problem)

    @script
    def attention_decode(
        q: sweep.pointer,
        k: sweep.pointer,
        v: sweep.pointer,
        mask: sweep.mask.pointer,
        out: sweep.out_pointer,
        partials: ~f32,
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
        cap: scaled.Cap,
        scale_numbers: scaled.Numbers,
    ):
        attrs.cuda.grid_dim = batch * kv_heads * splits * ceil_div(group * queries, tiles.rows) * slices
        attrs.cuda.block_dim = tiles.threads
        attrs.cuda.min_blocks = tiles.blocks_by_registers
        attrs.cuda.dynamic_smem_bytes = tiles.decode_bytes(problem)
        # Blocks that read the same keys are neighbours.
        tokens, all_rows, parts = cast(queries, i32), cast(group * queries, i32), cast(splits, i32)
        row_tiles = ceil_div(all_rows, tiles.rows)
        index, first_channel = blockIdx.x // slices, blockIdx.x % slices * tiles.values
        source, split, first_row = (
            index // row_tiles // parts,
            index // row_tiles % parts,
            index % row_tiles * tiles.rows,
        )
        sequence, kv_head = source // cast(kv_heads, i32), source % cast(kv_heads, i32)
        rows, channels = smaller(all_rows - first_row, tiles.rows), sweep.channels_from(first_channel)

        own, packing = [sequence, kv_head * group, 0], [first_row, tokens]
        load_queries(QUERY_START, q + offset_at(own, q_strides), rows, problem.head, *packing, *q_strides[1:])

        first_key, end = 0, cast(keys, i32)
        if is_masked:
            if (mask_strides[1] | mask_strides[2]) == 0:  # as with padding, or a cache that is not full
                find_hull(~first_key, ~end, mask + sequence * mask_strides[0], keys)
        skipped, seen = share_of(end - first_key, tiles.keys, split, parts)
        first_key += skipped
        shared = [sequence, kv_head, first_key]
        mask_rows = register_tensor(i64, [lane_rows])
        for r in unrolled(lane_rows):  # rows past the last read its mask again
            mask_rows[r] = _packed_offset(smaller(sweep.scores.row(r), rows - 1), *packing, *mask_strides[1:])

        sums = register_tensor(f32, sweep.outputs.shape)
        tops, totals = register_tensor(f32, [lane_rows]), register_tensor(f32, [lane_rows])
        if problem.sinks:
            for r in unrolled(lane_rows):
                head = own[1] + (first_row + smaller(sweep.scores.row(r), rows - 1)) // tokens
                sweep.softmax.start_with(tops, totals, r, sinks[0][head], split == 0 and sweep.key_warp == 0)
        state = [sums, tops, totals]
        key_rows = [k + offset_at(shared, k_strides), k_strides[2]]
        value_rows = [v + offset_at(shared, v_strides) + first_channel, v_strides[2], channels]
        paired = sweep.mask.has_aligned_pairs(mask, mask_strides)
        masking = [mask + offset_at(own, mask_strides) + first_key, mask_rows, paired]
        scales = scales_of(scale_pointers, scale_numbers)
        sweep.run(*state, *key_rows, *value_rows, seen, 0, scales.of_logits(scale), *cap, *masking)

        stage_parts(*state)
        part = partials + ((cast(source, i64) * all_rows + first_row) * splits + split) * problem.partial_floats
        result = [part, splits, rows, first_channel]
        write_result(out + offset_at(own, out_strides), *packing, *out_strides[1:], *result, *scales.ending)

    return [attention_decode, merge_stage(problem, target, _MERGE_LANES)]
