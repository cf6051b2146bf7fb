from hidet.lang import cast, f32, i32, i64, register_tensor

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import add, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.row_schedule import CpuRows
from _hpex_kernels.softmax.cpu.spans import Spans
from _hpex_kernels.softmax.masking import Masking
from _hpex_kernels.softmax.schedule import LONGEST_READ_AHEAD, AnyProblem


def backward(problem: AnyProblem, schedule: CpuRows, target: Target):
    """dx = scale * y * (grad - sum(grad * y))."""
    lanes, ways = target.lanes, schedule.ways
    inputs, outputs = Elements(problem.input, lanes), Output(problem.output, lanes, schedule.streams_from)
    total, masking = reduce_lanes(add, lanes, ways), Masking(problem)
    spans = Spans(masking, outputs, lanes, ways)

    @script
    def differentiate_row(
        grad: inputs.pointer,
        y: inputs.pointer,
        dx: outputs.pointer,
        scale: f32,
        first: i32,
        end: i32,
        width: i32,
        streams: bool,
    ):
        products = register_tensor(vec, [ways])
        for way in unrolled(ways):
            products[way] = splat(0.0)
        for way, column, count, is_cut in spans.chunks(first, end, width):
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(dx + column)
            product = inputs.load(grad + column, count) * inputs.load(y + column, count)
            products[way] += spans.hide(product, column, first, end, is_cut, 0.0)
        mean = total(products)
        ahead = width if width <= LONGEST_READ_AHEAD // inputs.item.nbytes else 0
        spans.clear(dx, 0, spans.floor(first), streams)
        for way, column, count, is_cut in spans.chunks(first, end, width):
            if schedule.reads_ahead and way % 2 == 0:
                prefetch(grad + ahead + column)
                prefetch(y + ahead + column)
            slopes = inputs.load(y + column, count) * ((inputs.load(grad + column, count) - mean) * scale)
            outputs.store(dx + column, spans.hide(slopes, column, first, end, is_cut, 0.0), count, streams)
        spans.clear(dx, spans.ceiling(end), width, streams)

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
        streams = outputs.should_stream(dx, rows * width)
        for worker in parallel(workers, uneven=masking.has_spans):
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    end = masking.end(row, width, *tensors, *scalars)
                    first = masking.first(row, end, *tensors, *scalars)
                    this_grad, this_y = grad + row_offset(row, *grad_rows), y + row_offset(row, *y_rows)
                    this_dx, scale = dx + cast(row, i64) * width, masking.scale(*tensors, *scalars)
                    if streams:  # a copy of the loop for each answer, as it is too short to hide a test
                        differentiate_row(this_grad, this_y, this_dx, scale, first, end, width, True)
                    else:
                        differentiate_row(this_grad, this_y, this_dx, scale, first, end, width, False)
            outputs.finish(streams)

    return [softmax_backward]
