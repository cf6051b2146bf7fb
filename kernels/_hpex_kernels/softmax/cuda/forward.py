import math

from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, u32
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.fp8 import elements_of
from _hpex_kernels.lib.cuda.maths import fast_exp, fused, maximum, precise_exp
from _hpex_kernels.lib.cuda.reduce import add
from _hpex_kernels.lib.cuda.row_reader import RowReader
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.row_schedule import CudaRows
from _hpex_kernels.softmax.cuda.spans import Chunks, Parts
from _hpex_kernels.softmax.masking import Masking, keep_statistics
from _hpex_kernels.softmax.schedule import AnyProblem, is_fast, mask_dtype

# A bare product could be fused with the subtraction of the maximum, and then exceed it.

_TOP, _SUM = 0, 1
"""A summary of some logits is two floats: their maximum, and the sum of their weights, exp(logit - maximum)."""


def forward(problem: AnyProblem, schedule: CudaRows, target: Target):
    lanes = schedule.lanes
    inputs, outputs = elements_of(problem.input, lanes, target), elements_of(problem.output, lanes, target)
    masks = Elements(mask_dtype(problem) or "float32", lanes)
    tile, masking = RowTile(schedule, problem.capacity), Masking(problem, masks.pointer)
    reader, parts = RowReader(tile, inputs, masks if masking.has_mask else None), Parts(tile)
    largest, total, chunk = tile.reducer(maximum), tile.reducer(add), Chunks(masking, lanes)
    exp = precise_exp if problem.output == "float32" and not is_fast(problem) else fast_exp
    Row = meta.types([inputs.pointer, masks.pointer])

    @script
    def unpack_logits(logits: ~f32, packed: ~u32, slot: i32, scale: f32, column: i32, first: i32, end: i32):
        biases = register_tensor(f32, [lanes])
        reader.unpack(logits, biases, packed, slot)
        if masking.is_on:
            for i in unrolled(lanes):
                logits[i] = fused(logits[i], scale, biases[i] if masking.has_mask else 0.0)
        chunk.hide(logits, column, first, end, -math.inf)

    @script
    def hold_weights(summary: ~f32, weights: ~f32, row: Row, scale: f32, first: i32, end: i32):
        """Sums up a held row, and leaves its weights in the threads' registers."""
        packed, top, sums = reader.registers(), masking.lowest_maximum, 0.0
        reader.fetch(packed, *row, 0, first, end)
        for slot, column in tile.chunks(end):
            if chunk.is_visible(column, first, end):
                unpack_logits(weights + slot * lanes, packed, slot, scale, column, first, end)
                for i in unrolled(lanes):
                    top = maximum(top, weights[slot * lanes + i])
        top = largest(top)
        for slot, column in tile.chunks(end):
            if chunk.is_visible(column, first, end):
                for i in unrolled(lanes):
                    weights[slot * lanes + i] = exp(weights[slot * lanes + i] - top)
                    sums += weights[slot * lanes + i]
        summary[_TOP], summary[_SUM] = top, total(sums)

    @script
    def clear(summary: ~f32):
        summary[_TOP], summary[_SUM] = f32.min_value, 0.0  # finite, so that a run of -inf adds 0 and not NaN

    @script
    def add_columns(summary: ~f32, row: Row, scale: f32, begin: i32, first: i32, end: i32):
        """Adds the thread's visible columns from `begin` on to its summary."""
        packed, logits = reader.registers(), register_tensor(f32, [lanes])
        for start in tile.batches(begin, end):
            reader.fetch(packed, *row, start, first, end)
            for slot, column in tile.chunks(end, start):
                if chunk.is_visible(column, first, end):
                    unpack_logits(logits, packed, slot, scale, column, first, end)
                    previous_top = summary[_TOP]
                    for i in unrolled(lanes):
                        summary[_TOP] = maximum(summary[_TOP], logits[i])
                    summary[_SUM] *= exp(previous_top - summary[_TOP])
                    for i in unrolled(lanes):
                        summary[_SUM] += exp(logits[i] - summary[_TOP])

    @script
    def combine_threads(summary: ~f32):
        top = largest(summary[_TOP])
        summary[_SUM] = total(summary[_SUM] * exp(summary[_TOP] - top))
        summary[_TOP] = top

    @script
    def softmax_parts(
        x: inputs.pointer,
        y: outputs.pointer,
        tensors: masking.Tensors,
        partials: ~f32,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: masking.Scalars,
    ):
        attrs.cuda.grid_dim = parts.summing_blocks(rows, workers)
        attrs.cuda.block_dim = tile.block_threads
        summary, row = register_tensor(f32, [2]), parts.row(workers)
        begin, stop = parts.columns(width, workers)
        end = masking.end(row, width, *tensors, *scalars)
        first = masking.first(row, end, *tensors, *scalars)
        this_x, mask = x + row_offset(row, *x_rows), masking.mask(row, *tensors, *scalars)
        clear(summary)
        add_columns(summary, this_x, mask, masking.scale(*tensors, *scalars), begin, first, smaller(end, stop))
        combine_threads(summary)
        if tile.member == 0:
            for i in unrolled(2):
                partials[2 * blockIdx.x + i] = summary[i]

    @script
    def softmax(
        x: inputs.pointer,
        y: outputs.pointer,
        tensors: masking.Tensors,
        partials: ~f32,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: masking.Scalars,
    ):
        attrs.cuda.grid_dim = parts.blocks(rows, workers)
        attrs.cuda.block_dim = tile.block_threads
        packed, values, summary = reader.registers(), register_tensor(f32, tile.registers), register_tensor(f32, [2])
        row = parts.row(workers)
        read_row = tile.row_to_read(row, rows)
        begin, stop = parts.columns(width, workers)
        end = masking.end(read_row, width, *tensors, *scalars)
        first = masking.first(read_row, end, *tensors, *scalars)
        this_x, mask = x + row_offset(read_row, *x_rows), masking.mask(read_row, *tensors, *scalars)
        scale = masking.scale(*tensors, *scalars)

        if tile.held:
            hold_weights(summary, values, this_x, mask, scale, first, end)
        else:
            clear(summary)
            if workers == 1:
                add_columns(summary, this_x, mask, scale, 0, first, end)
            elif tile.member < workers:
                for i in unrolled(2):
                    summary[i] = partials[2 * (row * workers + tile.member) + i]
            combine_threads(summary)
        share = masking.reciprocal(summary[_SUM])
        if masking.is_scaled:
            share *= masking.gain(*tensors, *scalars)

        if row < rows:
            if tile.member == 0 and begin == 0:
                keep_statistics(masking.statistics(row, *tensors, *scalars), share, summary[_TOP])
            for start in tile.batches(begin, stop):
                if not tile.held:
                    reader.fetch(packed, this_x, mask, start, first, smaller(end, stop))
                for slot, column in tile.chunks(stop, start):
                    if chunk.is_visible(column, first, end):
                        if not tile.held:
                            unpack_logits(~values[slot, 0], packed, slot, scale, column, first, end)
                            for i in unrolled(lanes):
                                values[slot, i] = exp(values[slot, i] - summary[_TOP])
                        for i in unrolled(lanes):
                            values[slot, i] *= share
                    chunk.hide(~values[slot, 0], column, first, end, 0.0)
                    outputs.store(y + cast(row, i64) * width + column, ~values[slot, 0])

    return [softmax] if tile.held else [softmax_parts, softmax]
