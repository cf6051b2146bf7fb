"""Softmax on CUDA. A row that fits its threads' registers is read once, and a wider one twice."""

import math

from hidet.lang import attrs, cast, f32, i32, i64, register_tensor
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.maths import fast_exp, maximum, precise_exp
from _hpex_kernels.lib.cuda.reduce import add
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.row_schedule import CudaRows
from _hpex_kernels.softmax.schedule import Problem


def forward(problem: Problem, schedule: CudaRows, target: Target):
    lanes = schedule.lanes
    inputs, outputs = Elements(problem.input, lanes), Elements(problem.output, lanes)
    tile = RowTile(schedule, problem.capacity)
    largest, total = tile.reducer(maximum), tile.reducer(add)
    exp = precise_exp if problem.output == "float32" and not problem.fast else fast_exp

    @script
    def normalize_held(x: inputs.pointer, y: outputs.pointer, width: i32, stores: bool):
        values, top, sums = register_tensor(f32, tile.registers), -math.inf, 0.0
        for slot, column in tile.chunks(width):
            inputs.load(~values[slot, 0], x + column)
        for slot, _ in tile.chunks(width):
            for i in unrolled(lanes):
                top = maximum(top, values[slot, i])
        top = largest(top)
        for slot, _ in tile.chunks(width):
            for i in unrolled(lanes):
                values[slot, i] = exp(values[slot, i] - top)
                sums += values[slot, i]
        scale = 1.0 / total(sums)
        if stores:
            for slot, column in tile.chunks(width):
                for i in unrolled(lanes):
                    values[slot, i] *= scale
                outputs.store(y + column, ~values[slot, 0])

    @script
    def normalize_streamed(x: inputs.pointer, y: outputs.pointer, width: i32, stores: bool):
        # The running maximum starts finite, so that a run of -inf adds 0 to the sum and not NaN.
        values, my_top, sums = register_tensor(f32, [lanes]), f32.min_value, 0.0
        for _, column in tile.chunks(width):
            inputs.load(values, x + column)
            previous_top = my_top
            for i in unrolled(lanes):
                my_top = maximum(my_top, values[i])
            sums *= exp(previous_top - my_top)
            for i in unrolled(lanes):
                sums += exp(values[i] - my_top)
        top = largest(my_top)
        scale = 1.0 / total(sums * exp(my_top - top))
        if stores:
            for _, column in tile.chunks(width):
                inputs.load(values, x + column)
                for i in unrolled(lanes):
                    values[i] = exp(values[i] - top) * scale
                outputs.store(y + column, values)

    normalize = normalize_held if tile.held else normalize_streamed

    @script
    def softmax(x: inputs.pointer, y: outputs.pointer, rows: i64, width: i64, workers: i64, x_rows: Rows):
        attrs.cuda.grid_dim = ceil_div(rows, tile.rows)
        attrs.cuda.block_dim = tile.block_threads
        row = blockIdx.x * tile.rows + tile.row
        source = x + row_offset(tile.row_to_read(row, rows), *x_rows)
        normalize(source, y + cast(row, i64) * width, width, row < rows)

    return [softmax]


def backward(problem: Problem, schedule: CudaRows, target: Target):
    """dx = y * (grad - sum(grad * y))."""
    lanes = schedule.lanes
    inputs, outputs = Elements(problem.input, lanes), Elements(problem.output, lanes)
    tile = RowTile(schedule, problem.capacity)
    total = tile.reducer(add)

    @script
    def load(incoming: ~f32, values: ~f32, grad: inputs.pointer, y: inputs.pointer):
        inputs.load(incoming, grad)
        inputs.load(values, y)

    @script
    def softmax_backward(
        grad: inputs.pointer,
        y: inputs.pointer,
        dx: outputs.pointer,
        rows: i64,
        width: i64,
        workers: i64,
        grad_rows: Rows,
        y_rows: Rows,
    ):
        attrs.cuda.grid_dim = ceil_div(rows, tile.rows)
        attrs.cuda.block_dim = tile.block_threads
        incoming, values = register_tensor(f32, tile.registers), register_tensor(f32, tile.registers)
        row = blockIdx.x * tile.rows + tile.row
        read_row = tile.row_to_read(row, rows)
        this_grad, this_y = grad + row_offset(read_row, *grad_rows), y + row_offset(read_row, *y_rows)

        if tile.held:  # each chunk has its own guard, so a sum between the loads would make them wait in turn
            for slot, column in tile.chunks(width):
                load(~incoming[slot, 0], ~values[slot, 0], this_grad + column, this_y + column)
        products = 0.0
        for slot, column in tile.chunks(width):
            if not tile.held:
                load(~incoming[slot, 0], ~values[slot, 0], this_grad + column, this_y + column)
            for i in unrolled(lanes):
                products += incoming[slot, i] * values[slot, i]
        mean = total(products)

        if row < rows:
            for slot, column in tile.chunks(width):
                if not tile.held:
                    load(~incoming[slot, 0], ~values[slot, 0], this_grad + column, this_y + column)
                for i in unrolled(lanes):
                    values[slot, i] *= incoming[slot, i] - mean
                outputs.store(dx + cast(row, i64) * width + column, ~values[slot, 0])

    return [softmax_backward]
