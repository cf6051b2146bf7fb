"""Attention for many queries. A block takes a tile of one head's queries, and its warps divide the rows.

If the tiles are too few for the GPU, the problem is `split`: several blocks share the keys that each tile has in sight.
"""

from hidet.ir.expr import Expr
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx

from _hpex_kernels.attention.cuda import mend
from _hpex_kernels.attention.cuda.hopper import forward as hopper
from _hpex_kernels.attention.cuda.order import work_finder
from _hpex_kernels.attention.cuda.output import OUTPUT, output_writer, part_writer
from _hpex_kernels.attention.cuda.spans import span_reader
from _hpex_kernels.attention.cuda.splits import merge_stage, share_of
from _hpex_kernels.attention.cuda.sweep import QUERY_START, Sweep
from _hpex_kernels.attention.cuda_schedule import NOTE_BYTES, Tiles
from _hpex_kernels.attention.dropout import RUN_KEYS
from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.shared_tile import shared_at
from _hpex_kernels.lib.cuda.tile_copy import Loader
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import Named, larger, script, smaller, unrolled

_MERGE_LANES = 2  # there are many rows, and as a rule few splits of each


def _count(splits: list[Expr]) -> Expr:
    """Only a split problem has the parameter."""
    return splits[0] if splits else i64(1)


def build(problem: Problem, tiles: Tiles | HopperTiles, target: Target):
    stages = hopper.build(problem, tiles) if isinstance(tiles, HopperTiles) else _stages(problem, tiles, target)
    return [*stages, *mend.forward_stages(problem)]


def _stages(problem: Problem, tiles: Tiles, target: Target):
    sweep, slices = Sweep(problem, tiles, target, stages_mask=True), tiles.slices(problem)
    query_loader = Loader(sweep.queries, tiles.threads, problem.aligned)
    find_work = work_finder(problem)
    read_spans, lane_rows = span_reader(tiles.rows), sweep.outputs.lane_rows
    write_output, write_parts = output_writer(sweep), part_writer(sweep)
    extras, scaled, is_masked = sweep.extras, Parameters(problem), bool(problem.mask)

    @script
    def attention(
        q: sweep.pointer,
        k: sweep.pointer,
        v: sweep.pointer,
        mask: sweep.mask.pointer,
        out: sweep.out_pointer,
        spans: ~i32,
        seed: ~i64,
        kept: ~f32,
        partials: Named(partials=~f32) if problem.split else Named(),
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
        span_strides: Strides,
        scale: f32,
        threshold: i64,
        boost: f32,
        splits: Named(splits=i64) if problem.split else Named(),
        cap: scaled.Cap,
        scale_numbers: scaled.Numbers,
    ):
        attrs.cuda.grid_dim = batch * kv_heads * ceil_div(queries, tiles.rows) * group * slices * _count(splits)
        attrs.cuda.block_dim = tiles.threads
        attrs.cuda.min_blocks = tiles.blocks_by_registers
        attrs.cuda.dynamic_smem_bytes = tiles.forward_bytes(problem)
        index, first_channel = blockIdx.x // slices, blockIdx.x % slices * tiles.values
        members, parts, source, tile = cast(group, i32), cast(_count(splits), i32), 0, 0
        # A split counts as a head of keys of its own, so the blocks that read the same keys are neighbours.
        sources, tile_count = batch * kv_heads * parts, ceil_div(queries, tiles.rows)
        find_work(~source, ~tile, index // members, sources, tile_count, ceil_div(cast(keys, i32), parts))
        split = source % parts
        source = source // parts
        sequence, kv_head = source // cast(kv_heads, i32), source % cast(kv_heads, i32)
        head, first_query = kv_head * members + index % members, tile * tiles.rows
        rows, channels = cast(queries, i32) - first_query, sweep.channels_from(first_channel)
        own = [sequence, head, first_query]

        cursor = query_loader.cursor(q + offset_at(own, q_strides), q_strides[2])
        query_loader.load(QUERY_START, cursor, rows, problem.head, q_strides[2])
        first_row = (sequence * kv_heads * group + head) * queries + first_query
        offset = offset_at(own, out_strides) + first_channel
        if problem.split:
            offset = (first_row * parts + split) * problem.partial_floats
        OUTPUT.write(tiles.forward_bytes(problem) - NOTE_BYTES, offset, rows)
        first_key, end = 0, cast(keys, i32)
        if problem.causal:
            end = smaller(end, first_query + smaller(rows, tiles.rows))
        if problem.spans:
            clamped = shared_at(tiles.span_start(problem), i32)
            read_spans(clamped, ~first_key, ~end, spans + offset_at(own, span_strides), span_strides[2], rows, keys)
            first_key -= first_key % RUN_KEYS
        if problem.split:
            skipped, seen = share_of(larger(end - first_key, 0), tiles.keys, split, parts)
            first_key += skipped
            end = first_key + seen
        if tiles.extras_bytes(problem):
            kept_row = kept + first_row * (keys if problem.keeps == "scores" else 2)
            kept_rows = rows if first_channel == 0 else 0  # the blocks of a wide head would all keep the same
            extras.note(kept_row, kept_rows, keys, seed, threshold, *own, first_key)
        if is_masked:
            sweep.mask.note(mask + offset_at(own, mask_strides) + first_key, rows, mask_strides[2])
        shared = [sequence, kv_head, first_key]

        sums = register_tensor(f32, sweep.outputs.shape)
        tops, totals = register_tensor(f32, [lane_rows]), register_tensor(f32, [lane_rows])
        if problem.sinks:
            for r in unrolled(lane_rows):
                sweep.softmax.start_with(tops, totals, r, sinks[0][head], split == 0)
        state = [sums, tops, totals]
        key_rows = [k + offset_at(shared, k_strides), k_strides[2]]
        value_rows = [v + offset_at(shared, v_strides) + first_channel, v_strides[2], channels]
        scales = scales_of(scale_pointers, scale_numbers)
        extent = [end - first_key, first_query - first_key]
        sweep.run(*state, *key_rows, *value_rows, *extent, scales.of_logits(scale), *cap)
        if problem.split:
            write_parts(*partials, *splits, first_channel, *state, boost)
        else:
            if problem.keeps == "statistics":
                extras.keep_statistics(tops, totals)
            write_output(out, out_strides[2], channels, sums, totals, boost, *scales.ending)

    return [attention, merge_stage(problem, target, _MERGE_LANES)] if problem.split else [attention]
