"""Attention for many queries. A block takes a tile of one head's queries, and its warps divide the rows."""

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.attention.cuda.softmax import normalizer
from _hpex_kernels.attention.cuda.sweep import QUERY_START, Sweep
from _hpex_kernels.attention.cuda_schedule import NOTE_BYTES, Tiles
from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.kernel import ITEM_BYTES, Target, ceil_div
from _hpex_kernels.lib.cuda.shared_tile import SharedTile, shared_at
from _hpex_kernels.lib.cuda.tile_copy import Loader, storer
from _hpex_kernels.lib.cuda.warp_tile import stager
from _hpex_kernels.lib.rows import Strides, offset_at
from _hpex_kernels.lib.script import larger, script, smaller, unrolled

_SECTION_BYTES = 16 << 20  # keys and values that stay in L2 together


def _work_finder(problem: Problem) -> Function:
    """Which head of keys, counted through the batch, and which tile of queries block `index` takes.

    Neighbouring blocks share their keys. Causal tiles differ in length, and a long one that starts late would run on
    alone, so there a section of several heads goes through its tiles together, longest first.
    """
    section_keys = _SECTION_BYTES // ((problem.head + problem.value_head) * ITEM_BYTES[problem.dtype])

    @script
    def find_work(source: ~i32, tile: ~i32, index: i32, sources: i32, tiles: i32, keys: i32):
        if problem.causal:
            sections = (sources - 1) // larger(section_keys // keys, 1) + 1
            size = (sources - 1) // sections + 1
            first, within = index // (size * tiles) * size, index % (size * tiles)
            size = smaller(size, sources - first)
            source[0], tile[0] = first + within % size, tiles - 1 - within // size
        else:
            source[0], tile[0] = index // tiles, index % tiles

    return find_work


def _output_steps(sweep: Sweep) -> tuple[Function, Function]:
    """The largest tiles leave no register free during the sweep, so the output's place waits in shared memory."""
    problem, tiles, outputs = sweep.problem, sweep.tiles, sweep.outputs
    staged = SharedTile(problem.dtype, tiles.rows, tiles.values)
    stage, store = stager(outputs, staged), storer(staged, tiles.threads, problem.aligned)
    note = shared_at(tiles.forward_bytes(problem) - NOTE_BYTES, i64)

    @script
    def note_output(offset: i64, rows: i32):
        if threadIdx.x == 0:
            note[0], note[1] = offset, rows

    @script
    def write_output(out: sweep.pointer, stride: i64, channels: i32, sums: outputs.type, totals: ~f32):
        for r in unrolled(outputs.lane_rows):
            factor = normalizer(totals[r])
            for c in unrolled(outputs.lane_columns):
                sums[r, c] *= factor
        stage(0, sweep.warp_row, sums)
        syncthreads()
        store(out + note[0], 0, note[1], channels, stride)

    return note_output, write_output


def build(problem: Problem, tiles: Tiles, target: Target):
    sweep, slices = Sweep(problem, tiles), tiles.slices(problem)
    query_loader = Loader(sweep.queries, tiles.threads, problem.aligned)
    find_work, lane_rows = _work_finder(problem), sweep.outputs.lane_rows
    note_output, write_output = _output_steps(sweep)

    @script
    def attention(
        q: sweep.pointer,
        k: sweep.pointer,
        v: sweep.pointer,
        mask: sweep.mask.pointer,
        out: sweep.pointer,
        spans: ~i32,
        seed: ~i64,
        kept: ~f32,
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
    ):
        attrs.cuda.grid_dim = batch * kv_heads * ceil_div(queries, tiles.rows) * group * slices
        attrs.cuda.block_dim = tiles.threads
        attrs.cuda.min_blocks = tiles.blocks_by_registers
        attrs.cuda.dynamic_smem_bytes = tiles.forward_bytes(problem)
        index, first_channel = blockIdx.x // slices, blockIdx.x % slices * tiles.values
        members, source, tile = cast(group, i32), 0, 0
        find_work(~source, ~tile, index // members, batch * kv_heads, ceil_div(queries, tiles.rows), keys)
        sequence, kv_head = source // cast(kv_heads, i32), source % cast(kv_heads, i32)
        head, first_query = kv_head * members + index % members, tile * tiles.rows
        rows, channels = cast(queries, i32) - first_query, sweep.channels_from(first_channel)
        own, shared = [sequence, head, first_query], [sequence, kv_head, 0]

        cursor = query_loader.cursor(q + offset_at(own, q_strides), q_strides[2])
        query_loader.load(QUERY_START, cursor, rows, problem.head, q_strides[2])
        note_output(offset_at(own, out_strides) + first_channel, rows)
        mask_rows = register_tensor(i64, [lane_rows])
        for r in unrolled(lane_rows):  # rows past the last read its mask again
            mask_rows[r] = smaller(sweep.warp_row + sweep.scores.row(r), rows - 1) * mask_strides[2]
        seen = cast(keys, i32)
        if problem.causal:
            seen = smaller(seen, first_query + smaller(rows, tiles.rows))

        sums = register_tensor(f32, sweep.outputs.shape)
        tops, totals = register_tensor(f32, [lane_rows]), register_tensor(f32, [lane_rows])
        state = [sums, tops, totals]
        key_rows = [k + offset_at(shared, k_strides), k_strides[2]]
        value_rows = [v + offset_at(shared, v_strides) + first_channel, v_strides[2], channels]
        masking = [mask + offset_at(own, mask_strides), mask_rows, sweep.mask.has_aligned_pairs(mask, mask_strides)]
        sweep.run(*state, *key_rows, *value_rows, seen, first_query, scale, *masking)
        write_output(out, out_strides[2], channels, sums, totals)

    return [attention]
