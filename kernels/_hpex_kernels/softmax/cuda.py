"""Softmax on CUDA. A row that fits its threads' registers is read once, and a wider one twice.

Chunks keep their places in the row, and so their alignment, whatever its visible span. Those outside the span are
only written, and the two that it cuts have their hidden values replaced.
"""

import math

from hidet.ir.expr import Expr, logical_and
from hidet.lang import attrs, cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.fp8 import elements_of
from _hpex_kernels.lib.cuda.maths import fast_exp, maximum, precise_exp
from _hpex_kernels.lib.cuda.reduce import add
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import primitive, script, unrolled
from _hpex_kernels.row_schedule import CudaRows
from _hpex_kernels.softmax.masking import Masking, keep_statistics
from _hpex_kernels.softmax.schedule import AnyProblem, is_fast, mask_dtype

# A bare product could be fused with the subtraction of the maximum, and then exceed it.
_logit = primitive("logit", [f32, f32, f32], f32, "fmaf(a, b, c)")


class _Chunks:
    """What a span, from `first` to before `end`, means for the chunk at a column."""

    def __init__(self, masking: Masking, lanes: int):
        self._has_spans, self._lanes = masking.has_spans, lanes

        @script
        def hide(values: ~f32, column: i32, first: i32, end: i32, fill: f32):
            if masking.has_spans:
                if column < first or column + lanes > end:
                    for i in unrolled(lanes):
                        if column + i < first or column + i >= end:
                            values[i] = fill

        self.hide = hide

    def is_visible(self, column: Expr, first: Expr, end: Expr) -> Expr | bool:
        return logical_and(column + self._lanes > first, column < end) if self._has_spans else True


def forward(problem: AnyProblem, schedule: CudaRows, target: Target):
    lanes = schedule.lanes
    inputs, outputs = elements_of(problem.input, lanes, target), elements_of(problem.output, lanes, target)
    masks = Elements(mask_dtype(problem) or "float32", lanes)
    tile, masking = RowTile(schedule, problem.capacity), Masking(problem, masks.pointer)
    largest, total, chunk = tile.reducer(maximum), tile.reducer(add), _Chunks(masking, lanes)
    exp = precise_exp if problem.output == "float32" and not is_fast(problem) else fast_exp

    @script
    def load(values: ~f32, biases: ~f32, x: inputs.pointer, mask: masks.pointer, column: i32):
        inputs.load(values, x + column)
        if masking.has_mask:
            masks.load(biases, mask + column)

    @script
    def make_logits(values: ~f32, biases: ~f32, scale: f32, column: i32, first: i32, end: i32):
        if masking.is_on:
            for i in unrolled(lanes):
                values[i] = _logit(values[i], scale, biases[i] if masking.has_mask else 0.0)
        chunk.hide(values, column, first, end, -math.inf)

    @script
    def softmax(
        x: inputs.pointer,
        y: outputs.pointer,
        tensors: masking.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        x_rows: Rows,
        scalars: masking.Scalars,
    ):
        attrs.cuda.grid_dim = ceil_div(rows, tile.rows)
        attrs.cuda.block_dim = tile.block_threads
        values, biases = register_tensor(f32, tile.registers), register_tensor(f32, tile.registers)
        row = blockIdx.x * tile.rows + tile.row
        read_row = tile.row_to_read(row, rows)
        end = masking.end(read_row, width, *tensors, *scalars)
        first = masking.first(read_row, end, *tensors, *scalars)
        this_x, mask = x + row_offset(read_row, *x_rows), masking.mask(read_row, *tensors, *scalars)
        scale, sums = masking.scale(*tensors, *scalars), 0.0

        if tile.held:
            top = masking.lowest_maximum
            for slot, column in tile.chunks(end):
                if chunk.is_visible(column, first, end):
                    load(~values[slot, 0], ~biases[slot, 0], this_x, mask, column)
            for slot, column in tile.chunks(end):
                if chunk.is_visible(column, first, end):
                    make_logits(~values[slot, 0], ~biases[slot, 0], scale, column, first, end)
                    for i in unrolled(lanes):
                        top = maximum(top, values[slot, i])
            top = largest(top)
            for slot, column in tile.chunks(end):
                if chunk.is_visible(column, first, end):
                    for i in unrolled(lanes):
                        values[slot, i] = exp(values[slot, i] - top)
                        sums += values[slot, i]
        else:
            my_top = f32.min_value  # finite, so that a run of -inf adds 0 to the sum and not NaN
            for _, column in tile.chunks(end):
                if chunk.is_visible(column, first, end):
                    load(values, biases, this_x, mask, column)
                    make_logits(values, biases, scale, column, first, end)
                    previous_top = my_top
                    for i in unrolled(lanes):
                        my_top = maximum(my_top, values[0, i])
                    sums *= exp(previous_top - my_top)
                    for i in unrolled(lanes):
                        sums += exp(values[0, i] - my_top)
            top = largest(my_top)
            sums *= exp(my_top - top)
        share = masking.reciprocal(total(sums))
        if masking.is_scaled:
            share *= masking.gain(*tensors, *scalars)

        if row < rows:
            if tile.member == 0:
                keep_statistics(masking.statistics(row, *tensors, *scalars), share, top)
            for slot, column in tile.chunks(width):
                if chunk.is_visible(column, first, end):
                    if not tile.held:
                        load(values, biases, this_x, mask, column)
                        make_logits(values, biases, scale, column, first, end)
                        for i in unrolled(lanes):
                            values[0, i] = exp(values[0, i] - top)
                    for i in unrolled(lanes):
                        values[slot, i] *= share
                chunk.hide(~values[slot, 0], column, first, end, 0.0)
                outputs.store(y + cast(row, i64) * width + column, ~values[slot, 0])

    return [softmax]


def backward(problem: AnyProblem, schedule: CudaRows, target: Target):
    """dx = scale * y * (grad - sum(grad * y))."""
    lanes = schedule.lanes
    inputs, outputs = Elements(problem.input, lanes), Elements(problem.output, lanes)
    tile, masking = RowTile(schedule, problem.capacity), Masking(problem)
    total, chunk = tile.reducer(add), _Chunks(masking, lanes)

    @script
    def load(incoming: ~f32, values: ~f32, grad: inputs.pointer, y: inputs.pointer):
        inputs.load(incoming, grad)
        inputs.load(values, y)

    @script
    def softmax_backward(
        grad: inputs.pointer,
        y: inputs.pointer,
        dx: outputs.pointer,
        tensors: masking.Tensors,
        rows: i64,
        width: i64,
        workers: i64,
        grad_rows: Rows,
        y_rows: Rows,
        scalars: masking.Scalars,
    ):
        attrs.cuda.grid_dim = ceil_div(rows, tile.rows)
        attrs.cuda.block_dim = tile.block_threads
        incoming, values = register_tensor(f32, tile.registers), register_tensor(f32, tile.registers)
        row = blockIdx.x * tile.rows + tile.row
        read_row = tile.row_to_read(row, rows)
        end = masking.end(read_row, width, *tensors, *scalars)
        first = masking.first(read_row, end, *tensors, *scalars)
        this_grad, this_y = grad + row_offset(read_row, *grad_rows), y + row_offset(read_row, *y_rows)

        if tile.held:  # each chunk has its own guard, so a sum between the loads would make them wait in turn
            for slot, column in tile.chunks(end):
                if chunk.is_visible(column, first, end):
                    load(~incoming[slot, 0], ~values[slot, 0], this_grad + column, this_y + column)
        products = 0.0
        for slot, column in tile.chunks(end):
            if chunk.is_visible(column, first, end):
                if not tile.held:
                    load(~incoming[slot, 0], ~values[slot, 0], this_grad + column, this_y + column)
                chunk.hide(~incoming[slot, 0], column, first, end, 0.0)
                chunk.hide(~values[slot, 0], column, first, end, 0.0)
                for i in unrolled(lanes):
                    products += incoming[slot, i] * values[slot, i]
        mean = total(products)

        if row < rows:
            for slot, column in tile.chunks(width):
                if chunk.is_visible(column, first, end):
                    if not tile.held:
                        load(~incoming[slot, 0], ~values[slot, 0], this_grad + column, this_y + column)
                    for i in unrolled(lanes):
                        values[slot, i] *= (incoming[slot, i] - mean) * masking.scale(*tensors, *scalars)
                chunk.hide(~values[slot, 0], column, first, end, 0.0)
                outputs.store(dx + cast(row, i64) * width + column, ~values[slot, 0])

    return [softmax_backward]
