"""dx = scale * y * (grad - sum(grad * y))."""

from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor
from hidet.lang.cuda import blockIdx

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import add
from _hpex_kernels.lib.cuda.row_reader import RowReader
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.row_schedule import CudaRows
from _hpex_kernels.softmax.cuda.spans import Chunks, Parts
from _hpex_kernels.softmax.masking import Masking
from _hpex_kernels.softmax.schedule import AnyProblem


def backward(problem: AnyProblem, schedule: CudaRows, target: Target):
    lanes = schedule.lanes
    inputs, outputs = Elements(problem.input, lanes), Elements(problem.output, lanes)
    tile, masking = RowTile(schedule, problem.capacity), Masking(problem)
    reader, parts = RowReader(tile, inputs, inputs), Parts(tile)
    total, chunk = tile.reducer(add), Chunks(masking, lanes)
    Row = meta.types([inputs.pointer] * 2)  # of the gradient and of the probabilities

    @script
    def sum_products(incoming: ~f32, values: ~f32, row: Row, begin: i32, first: i32, end: i32) -> f32:
        """Over the thread's visible columns from `begin` on. The last batch of them stays in its registers."""
        packed, products = reader.registers(), 0.0
        for start in tile.batches(begin, end):
            reader.fetch(packed, *row, start, first, end)
            for slot, column in tile.chunks(end, start):
                if chunk.is_visible(column, first, end):
                    chunk_grad, chunk_y = incoming + slot * lanes, values + slot * lanes
                    reader.unpack(chunk_grad, chunk_y, packed, slot)
                    chunk.hide(chunk_grad, column, first, end, 0.0)
                    chunk.hide(chunk_y, column, first, end, 0.0)
                    for i in unrolled(lanes):
                        products += chunk_grad[i] * chunk_y[i]
        return products

    @script
    def softmax_backward_parts(
        grad: inputs.pointer,
        y: inputs.pointer,
        dx: outputs.pointer,
        tensors: masking.Tensors,
        partials: ~f32,
        rows: i64,
        width: i64,
        workers: i64,
        grad_rows: Rows,
        y_rows: Rows,
        scalars: masking.Scalars,
    ):
        attrs.cuda.grid_dim = parts.summing_blocks(rows, workers)
        attrs.cuda.block_dim = tile.block_threads
        incoming, values = register_tensor(f32, tile.registers), register_tensor(f32, tile.registers)
        row = parts.row(workers)
        begin, stop = parts.columns(width, workers)
        end = masking.end(row, width, *tensors, *scalars)
        first = masking.first(row, end, *tensors, *scalars)
        this_grad, this_y = grad + row_offset(row, *grad_rows), y + row_offset(row, *y_rows)
        products = total(sum_products(incoming, values, this_grad, this_y, begin, first, smaller(end, stop)))
        if tile.member == 0:
            partials[blockIdx.x] = products

    @script
    def softmax_backward(
        grad: inputs.pointer,
        y: inputs.pointer,
        dx: outputs.pointer,
        tensors: masking.Tensors,
        partials: ~f32,
        rows: i64,
        width: i64,
        workers: i64,
        grad_rows: Rows,
        y_rows: Rows,
        scalars: masking.Scalars,
    ):
        attrs.cuda.grid_dim = parts.blocks(rows, workers)
        attrs.cuda.block_dim = tile.block_threads
        packed = reader.registers()
        incoming, values = register_tensor(f32, tile.registers), register_tensor(f32, tile.registers)
        row = parts.row(workers)
        read_row = tile.row_to_read(row, rows)
        begin, stop = parts.columns(width, workers)
        end = masking.end(read_row, width, *tensors, *scalars)
        first = masking.first(read_row, end, *tensors, *scalars)
        this_grad, this_y = grad + row_offset(read_row, *grad_rows), y + row_offset(read_row, *y_rows)

        products = 0.0
        if tile.held or workers == 1:
            products = sum_products(incoming, values, this_grad, this_y, 0, first, end)
        elif tile.member < workers:
            products = partials[row * workers + tile.member]
        mean = total(products)

        if row < rows:
            for start in tile.batches(begin, stop):
                if not tile.held:
                    reader.fetch(packed, this_grad, this_y, start, first, smaller(end, stop))
                for slot, column in tile.chunks(stop, start):
                    if chunk.is_visible(column, first, end):
                        if not tile.held:
                            reader.unpack(~incoming[slot, 0], ~values[slot, 0], packed, slot)
                        for i in unrolled(lanes):
                            values[slot, i] *= (incoming[slot, i] - mean) * masking.scale(*tensors, *scalars)
                    chunk.hide(~values[slot, 0], column, first, end, 0.0)
                    outputs.store(dx + cast(row, i64) * width + column, ~values[slot, 0])

    return [softmax_backward] if tile.held else [softmax_backward_parts, softmax_backward]
