"""RMSNorm on the CPU. A worker takes a run of rows and passes over each twice, the second time in its cache."""

from hidet.lang import cast, f32, f64, i32, i64, register_tensor

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import add, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.rms_norm.maths import input_gradient, inverse_rms, projection
from _hpex_kernels.rms_norm.schedule import Problem
from _hpex_kernels.row_schedule import CpuRows

# One long running sum would lose float32's last bits, so sums are taken in segments and then added.
_SEGMENT_COLUMNS, _SEGMENT_ROWS = 2048, 64


def _weigher(problem: Problem, weights: Elements):
    weighted = problem.weight is not None

    @script
    def weigh(values: vec, weight: weights.pointer, count: int) -> vec:
        if weighted:
            values = values * weights.load(weight, count)
        return values

    return weigh


def forward(problem: Problem, schedule: CpuRows, target: Target):
    width, lanes, ways = problem.width, target.lanes, schedule.ways
    inputs, weights = Elements(problem.input, lanes), Elements(problem.weight or "float32", lanes)
    outputs = Output(problem.output, lanes, schedule.streams_from)
    weigh, total = _weigher(problem, weights), reduce_lanes(add, lanes, ways)
    stores_r = problem.statistics

    @script
    def sum_squares(x: inputs.pointer, y: outputs.pointer, columns: i32) -> f32:
        squares = register_tensor(vec, [ways])
        for way in unrolled(ways):
            squares[way] = splat(0.0)
        for way, column, count in chunks(columns, lanes, ways):
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(y + column)
            values = inputs.load(x + column, count)
            squares[way] += values * values
        return total(squares)

    @script
    def normalize_row(
        x: inputs.pointer, weight: weights.pointer, y: outputs.pointer, eps: f32, next_x: inputs.pointer, streams: bool
    ) -> f32:
        squares = cast(0.0, f64)
        for start, columns in chunks(width, _SEGMENT_COLUMNS):
            squares += sum_squares(x + start, y + start, columns)
        r = inverse_rms(cast(squares, f32), width, eps)
        for way, column, count in chunks(width, lanes, ways):
            if schedule.reads_ahead and way % 2 == 0:
                prefetch(next_x + column)
            values = weigh(inputs.load(x + column, count) * r, weight + column, count)
            outputs.store(y + column, values, count, streams)
        return r

    @script
    def rms_norm(
        x: inputs.pointer,
        weight: weights.pointer,
        y: outputs.pointer,
        statistics: ~f32,
        rows: i64,
        workers: i64,
        x_rows: Rows,
        eps: f32,
    ):
        streams = outputs.should_stream(y, rows * width)
        for worker in parallel(workers):
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    this_x, next_x = x + row_offset(row, *x_rows), x + row_offset(row + 1, *x_rows)
                    r = normalize_row(this_x, weight, y + cast(row, i64) * width, eps, next_x, streams)
                    if stores_r:
                        statistics[row] = r
            outputs.finish(streams)

    return [rms_norm]


def backward(problem: Problem, schedule: CpuRows, target: Target):
    width, lanes, ways, weighted = problem.width, target.lanes, schedule.ways, problem.weight is not None
    inputs, weights = Elements(problem.input, lanes), Elements(problem.weight or "float32", lanes)
    grads, outputs = Elements(problem.output, lanes), Output(problem.input, lanes, schedule.streams_from)
    floats, weigh, total = Elements("float32", lanes), _weigher(problem, weights), reduce_lanes(add, lanes, ways)
    is_given_r = problem.statistics

    @script
    def add_sums(
        sums: ~f64, grad: grads.pointer, x: inputs.pointer, weight: weights.pointer, dx: inputs.pointer, columns: i32
    ):
        squares, products = register_tensor(vec, [ways]), register_tensor(vec, [ways])
        for way in unrolled(ways):
            squares[way], products[way] = splat(0.0), splat(0.0)
        for way, column, count in chunks(columns, lanes, ways):
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(dx + column)
            values = inputs.load(x + column, count)
            squares[way] += values * values
            products[way] += weigh(grads.load(grad + column, count), weight + column, count) * values
        sums[0], sums[1] = sums[0] + total(squares), sums[1] + total(products)

    @script
    def move_segment(partial: ~f32, segment: ~f32):
        for column, count in chunks(width, lanes):
            sums = floats.load(partial + column, count) + floats.load(segment + column, count)
            floats.store(partial + column, sums, count)
            floats.store(segment + column, splat(0.0), count)

    @script
    def differentiate_row(
        grad: grads.pointer,
        x: inputs.pointer,
        weight: weights.pointer,
        given_r: ~f32,
        dx: inputs.pointer,
        partial: ~f32,
        eps: f32,
        streams: bool,
    ):
        sums = register_tensor(f64, [2])
        sums[0], sums[1] = 0.0, 0.0
        for start, columns in chunks(width, _SEGMENT_COLUMNS):
            add_sums(sums, grad + start, x + start, weight + start, dx + start, columns)
        r = inverse_rms(cast(sums[0], f32), width, eps)
        if is_given_r:
            r = given_r[0]
        projected = projection(cast(sums[1], f32), r, width)
        for column, count in chunks(width, lanes):
            if schedule.reads_ahead:
                prefetch(x + width + column)
                prefetch(grad + width + column)
            values, incoming = inputs.load(x + column, count), grads.load(grad + column, count)
            u = weigh(incoming, weight + column, count)
            outputs.store(dx + column, input_gradient(u, values, r, projected), count, streams)
            if weighted:
                floats.store(partial + column, floats.load(partial + column, count) + incoming * (values * r), count)

    @script
    def rms_norm_backward(
        grad: grads.pointer,
        x: inputs.pointer,
        weight: weights.pointer,
        statistics: ~f32,
        dx: inputs.pointer,
        dweight: weights.pointer,
        partials: ~f32,
        rows: i64,
        workers: i64,
        grad_rows: Rows,
        x_rows: Rows,
        eps: f32,
    ):
        streams = outputs.should_stream(dx, rows * width)
        for worker in parallel(workers):
            partial, segment = partials + cast(worker, i64) * width, partials + (workers + worker) * width
            if weighted:
                for column, count in chunks(width, lanes):
                    floats.store(partial + column, splat(0.0), count)
                    floats.store(segment + column, splat(0.0), count)
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    this_grad, this_x = grad + row_offset(row, *grad_rows), x + row_offset(row, *x_rows)
                    this_dx = dx + cast(row, i64) * width
                    differentiate_row(this_grad, this_x, weight, statistics + row, this_dx, segment, eps, streams)
                    if weighted and row % _SEGMENT_ROWS == _SEGMENT_ROWS - 1:
                        move_segment(partial, segment)
            if weighted:
                move_segment(partial, segment)
            outputs.finish(streams)

    @script
    def sum_partials(dweight: weights.pointer, partials: ~f32, workers: i64):
        for column, count in chunks(width, lanes):
            sums = splat(0.0)
            for worker in range(workers):
                sums += floats.load(partials + cast(worker, i64) * width + column, count)
            weights.store(dweight + column, sums, count)

    return [rms_norm_backward, sum_partials] if weighted else [rms_norm_backward]
