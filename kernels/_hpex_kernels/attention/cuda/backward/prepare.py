"""The first stage. A block notes what the sweeps need of one tile of queries, and clears its sums of dq."""

import math

from hidet.ir.func import Function
from hidet.lang import attrs, cast, f32, i32, register_tensor, repeat, spatial, u32
from hidet.lang.cuda import blockIdx, syncthreads

from _hpex_kernels.attention.cuda.backward.call import named
from _hpex_kernels.attention.cuda.backward.layout import DELTA, RECIPROCAL, TOP, Layout, fetcher
from _hpex_kernels.attention.cuda.softmax import has_bias
from _hpex_kernels.attention.cuda.spans import span_reader
from _hpex_kernels.attention.cuda_backward_schedule import ROW_NOTE_BYTES
from _hpex_kernels.attention.maths import Parameters, scales_of
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import WARP
from _hpex_kernels.lib.cuda.shared_tile import THREAD
from _hpex_kernels.lib.cuda.tile_copy import commit_copies, wait_for_copies
from _hpex_kernels.lib.cuda.warp_tile import RowProduct, WarpTile
from _hpex_kernels.lib.script import script, unrolled

_NOTE_FLOATS = ROW_NOTE_BYTES // 4
_quads = Elements("float32", 4)


def _note_writer(layout: Layout) -> Function:
    """The deltas are the diagonal of dO O^T. On the tensor core they are rounded just as dO V^T will be, so that the
    two cancel exactly in a row that sees one key."""
    problem, grads, square = layout.problem, layout.grads, WarpTile(16, 16)
    product = RowProduct(square, grads, grads, held=False)
    missing_top = math.inf if has_bias(problem) else 0.0  # a row past the last scores 0, plus the last one's bias
    scaled = Parameters(problem)

    @script
    def write_note(notes: ~f32, row: i32, statistics: ~f32, exists: bool, delta: f32):
        notes[layout.note_index(TOP, row)] = statistics[0] if exists else missing_top
        notes[layout.note_index(RECIPROCAL, row)] = statistics[1] if exists else 0.0
        notes[layout.note_index(DELTA, row)] = delta

    @script
    def write_notes(notes: ~f32, statistics: ~f32, rows: i32, pointers: scaled.Pointers, numbers: scaled.Numbers):
        sums, words = register_tensor(f32, square.shape), register_tensor(u32, product.words_shape)
        first_row = THREAD // WARP * square.rows
        square.clear(sums)
        product.multiply(sums, words, 0, first_row, grads.bytes, first_row)
        for r, later in unrolled(2, 2):
            if square.row(r) == square.column(2 * r + later):
                row = first_row + square.row(r)
                note = [notes, row, statistics + 2 * row, row < rows]
                write_note(*note, scales_of(pointers, numbers).stored_delta(sums[r, 2 * r + later]))

    return write_notes


def _clearer(floats: int, threads: int) -> Function:
    @script
    def clear(sums: ~f32):
        zeros = register_tensor(f32, [4])
        for i in unrolled(4):
            zeros[i] = 0.0
        for quad in (repeat(floats // 4 // threads) * spatial(threads)).on(THREAD):
            _quads.store(sums + 4 * quad, zeros)

    return clear


def prepare(layout: Layout) -> Function:
    problem, tiles, threads = layout.problem, layout.tiles, layout.tiles.rows // 16 * WARP
    fetch = fetcher(layout.grads, problem.value_head, threads, problem.aligned)
    write_notes, read_spans = _note_writer(layout), span_reader(tiles.rows)
    clear = _clearer(layout.dq.sums.floats, threads)

    @script
    def attention_backward_prepare(arguments: layout.Parameters):
        call = named(arguments)
        attrs.cuda.grid_dim = tiles.query_tiles(call.sizes)
        attrs.cuda.block_dim = threads
        attrs.cuda.min_blocks = 2  # or ptxas would spill to fit the most
        attrs.cuda.dynamic_smem_bytes = tiles.prepare_bytes(problem)
        number = cast(blockIdx.x, i32)
        sequence, head, first_query = layout.locate_queries(call, number)
        own, rows, notes = [sequence, head, first_query], call.queries - first_query, layout.notes(call, number)

        fetch(0, call.grad.at(*own), call.grad.stride, rows)
        fetch(layout.grads.bytes, call.out.at(*own), call.out.stride, rows)
        commit_copies()
        if not problem.deterministic:
            clear(layout.dq_sums(call, number))
        if problem.spans:
            first, end, clamped = 0, 0, cast(notes + tiles.rows * _NOTE_FLOATS, ~i32)
            read_spans(clamped, ~first, ~end, call.spans.at(*own), call.spans.stride, rows, call.keys)
            if THREAD == 0:
                hull = layout.hull(call, number)
                hull[0], hull[1] = first, end
        wait_for_copies(0)
        syncthreads()
        write_notes(notes, call.statistics + 2 * call.row(*own), rows, *call.scales.arguments)

    return attention_backward_prepare
