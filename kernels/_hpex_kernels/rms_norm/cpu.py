"""The norms on the CPU. A worker takes a run of rows, and its later passes over each find it in the cache."""

from hidet.lang import cast, f32, f64, i32, i64, meta, register_tensor

from _hpex_kernels.kernel import Dtype, Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import chunks, parallel, share_of
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.cpu.vector import add, keep_first, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.rms_norm.maths import centered_squares, input_gradient, inverse_rms, offset_weight, projection
from _hpex_kernels.rms_norm.schedule import Problem
from _hpex_kernels.row_schedule import CpuRows

# One long running sum would lose float32's last bits, so sums are taken in segments and then added.
_SEGMENT_COLUMNS, _SEGMENT_ROWS = 2048, 64
# Where a row's sums are kept: of x^2, of x, of u * x and of u, with x measured from its center.
_SQUARES, _VALUES, _PRODUCTS, _GRADS = range(4)


def _elements(lanes: int, *dtypes: Dtype | None) -> list[Elements]:
    return [Elements(dtype or "float32", lanes) for dtype in dtypes]


def _weigher(problem: Problem, weights: Elements):
    weighted = problem.weight is not None

    @script
    def weigh(values: vec, weight: weights.pointer, count: int) -> vec:
        if weighted:
            values = values * offset_weight(weights.load(weight, count), problem.offset)
        return values

    return weigh


def _centering(problem: Problem, items: Elements, lanes: int, ways: int):
    """`center_of(row)`, and `load_from(center, source, count)`, which pads with zeros. RMSNorm's center is 0."""
    width, total = problem.width, reduce_lanes(add, lanes, ways)

    @script
    def center_of(x: items.pointer) -> f32:
        center = 0.0
        if problem.centered:
            for start, columns in chunks(width, _SEGMENT_COLUMNS):
                sums = register_tensor(vec, [ways])
                for way in unrolled(ways):
                    sums[way] = splat(0.0)
                for way, column, count in chunks(columns, lanes, ways):
                    sums[way] += items.load(x + start + column, count)
                center += total(sums) * (1 / width)
        return center

    @script
    def load_from(center: f32, x: items.pointer, count: i32) -> vec:
        values = items.load(x, count)
        if problem.centered:
            values = values - center
            if count < lanes:
                values = keep_first(values, count, 0.0)
        return values

    return center_of, load_from


def forward(problem: Problem, schedule: CpuRows, target: Target):
    width, lanes, ways, centered = problem.width, target.lanes, schedule.ways, problem.centered
    inputs, residuals, items = _elements(lanes, problem.input, problem.residual, problem.sum)
    weights, biases = _elements(lanes, problem.weight, problem.bias)
    outputs = Output(problem.output, lanes, schedule.streams_from)
    weigh, total = _weigher(problem, weights), reduce_lanes(add, lanes, ways)
    center_of, load_from = _centering(problem, items, lanes, ways)
    stores_r, biased, adds = problem.statistics, problem.bias is not None, problem.residual is not None

    @script
    def add_rows(x: inputs.pointer, residual: residuals.pointer, summed: items.pointer):
        for column, count in chunks(width, lanes):
            values = inputs.load(x + column, count) + residuals.load(residual + column, count)
            items.store(summed + column, values, count)

    @script
    def add_sums(sums: ~f64, x: items.pointer, y: outputs.pointer, center: f32, columns: i32):
        squares, plain = register_tensor(vec, [ways]), register_tensor(vec, [ways])
        for way in unrolled(ways):
            squares[way], plain[way] = splat(0.0), splat(0.0)
        for way, column, count in chunks(columns, lanes, ways):
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(y + column)
            values = load_from(center, x + column, count)
            squares[way] += values * values
            if centered:
                plain[way] += values
        sums[_SQUARES] += total(squares)
        if centered:
            sums[_VALUES] += total(plain)

    @script
    def normalize_row(
        x: items.pointer,
        weight: weights.pointer,
        bias: biases.pointer,
        y: outputs.pointer,
        eps: f32,
        next_x: inputs.pointer,
        next_residual: residuals.pointer,
        streams: bool,
    ) -> f32:
        center, sums = center_of(x), register_tensor(f64, [2])
        sums[_SQUARES], sums[_VALUES] = 0.0, 0.0
        for start, columns in chunks(width, _SEGMENT_COLUMNS):
            add_sums(sums, x + start, y + start, center, columns)
        squares, rest = cast(sums[_SQUARES], f32), cast(sums[_VALUES], f32) / float(width)
        if centered:
            squares = centered_squares(squares, rest, width)
        r = inverse_rms(squares, width, eps)
        for way, column, count in chunks(width, lanes, ways):
            if schedule.reads_ahead and way % 2 == 0:
                prefetch(next_x + column)
            if schedule.reads_ahead and adds:
                prefetch(next_residual + column)
                prefetch(x + width + column)
            values = load_from(center, x + column, count)
            if centered:
                values = values - rest
            values = weigh(values * r, weight + column, count)
            if biased:
                values += biases.load(bias + column, count)
            outputs.store(y + column, values, count, streams)
        return r

    @script
    def rms_norm(
        x: inputs.pointer,
        weight: weights.pointer,
        y: outputs.pointer,
        statistics: ~f32,
        bias: biases.pointer,
        residual: residuals.pointer,
        summed: items.pointer,
        rows: i64,
        workers: i64,
        x_rows: Rows,
        residual_rows: Rows,
        eps: f32,
    ):
        streams = outputs.should_stream(y, rows * width)
        for worker in parallel(workers):
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    this_x, next_x = x + row_offset(row, *x_rows), x + row_offset(row + 1, *x_rows)
                    source, next_residual, place = cast(this_x, items.pointer), residual, cast(row, i64) * width
                    if adds:
                        source, next_residual = summed + place, residual + row_offset(row + 1, *residual_rows)
                        add_rows(this_x, residual + row_offset(row, *residual_rows), source)
                    r = normalize_row(source, weight, bias, y + place, eps, next_x, next_residual, streams)
                    if stores_r:
                        statistics[row] = r
            outputs.finish(streams)

    return [rms_norm]


def backward(problem: Problem, schedule: CpuRows, target: Target):
    width, lanes, ways, centered = problem.width, target.lanes, schedule.ways, problem.centered
    inputs, weights, biases, grads = _elements(lanes, problem.input, problem.weight, problem.bias, problem.output)
    floats, outputs = Elements("float32", lanes), Output(problem.input, lanes, schedule.streams_from)
    weigh, total = _weigher(problem, weights), reduce_lanes(add, lanes, ways)
    center_of, load_from = _centering(problem, inputs, lanes, ways)
    weighted, biased, adds = problem.weight is not None, problem.bias is not None, problem.residual is not None
    is_given_r = problem.statistics
    span, bias_start = problem.parameters * width, weighted * width  # of a worker's partial sums

    @script
    def add_sums(
        sums: ~f64,
        grad: grads.pointer,
        x: inputs.pointer,
        weight: weights.pointer,
        dx: inputs.pointer,
        center: f32,
        columns: i32,
    ):
        squares, plain, products, weighed = [register_tensor(vec, [ways]) for _ in [0, 1, 2, 3]]
        for way in unrolled(ways):
            squares[way], plain[way], products[way], weighed[way] = splat(0.0), splat(0.0), splat(0.0), splat(0.0)
        for way, column, count in chunks(columns, lanes, ways):
            if schedule.prefetches_output and way % 2 == 0:
                prefetch(dx + column)
            values = load_from(center, x + column, count)
            u = weigh(grads.load(grad + column, count), weight + column, count)
            squares[way] += values * values
            products[way] += u * values
            if centered:
                plain[way] += values
                weighed[way] += u
        sums[_SQUARES], sums[_PRODUCTS] = sums[_SQUARES] + total(squares), sums[_PRODUCTS] + total(products)
        if centered:
            sums[_VALUES], sums[_GRADS] = sums[_VALUES] + total(plain), sums[_GRADS] + total(weighed)

    @script
    def add_to(target: ~f32, terms: vec, count: i32):
        floats.store(target, floats.load(target, count) + terms, count)

    @script
    def move_segment(partial: ~f32, segment: ~f32):
        for column, count in chunks(span, lanes):
            add_to(partial + column, floats.load(segment + column, count), count)
            floats.store(segment + column, splat(0.0), count)

    @script
    def differentiate_row(
        grad: grads.pointer,
        x: inputs.pointer,
        weight: weights.pointer,
        residual: inputs.pointer,
        given_r: ~f32,
        dx: inputs.pointer,
        partial: ~f32,
        eps: f32,
        streams: bool,
    ):
        center, sums = center_of(x), register_tensor(f64, [4])
        for kind in meta.range(4):
            sums[kind] = 0.0
        for start, columns in chunks(width, _SEGMENT_COLUMNS):
            add_sums(sums, grad + start, x + start, weight + start, dx + start, center, columns)
        squares, products = cast(sums[_SQUARES], f32), cast(sums[_PRODUCTS], f32)
        rest, mean_u = cast(sums[_VALUES], f32) / float(width), cast(sums[_GRADS], f32) / float(width)
        if centered:
            squares, products = centered_squares(squares, rest, width), products - rest * cast(sums[_GRADS], f32)
        r = inverse_rms(squares, width, eps)
        if is_given_r:
            r = given_r[0]
        projected = projection(products, r, width)
        for column, count in chunks(width, lanes):
            if schedule.reads_ahead:
                prefetch(x + width + column)
                prefetch(grad + width + column)
                if adds:
                    prefetch(residual + width + column)
            values, incoming = load_from(center, x + column, count), grads.load(grad + column, count)
            u = weigh(incoming, weight + column, count)
            if centered:
                values, u = values - rest, u - mean_u
            gradient = input_gradient(u, values, r, projected)
            if adds:
                gradient += inputs.load(residual + column, count)
            outputs.store(dx + column, gradient, count, streams)
            if weighted:
                add_to(partial + column, incoming * (values * r), count)
            if biased:
                add_to(partial + bias_start + column, incoming, count)

    @script
    def rms_norm_backward(
        grad: grads.pointer,
        x: inputs.pointer,
        weight: weights.pointer,
        statistics: ~f32,
        dx: inputs.pointer,
        dweight: weights.pointer,
        partials: ~f32,
        dbias: biases.pointer,
        residual: inputs.pointer,
        rows: i64,
        workers: i64,
        grad_rows: Rows,
        x_rows: Rows,
        residual_rows: Rows,
        eps: f32,
    ):
        streams = outputs.should_stream(dx, rows * width)
        for worker in parallel(workers):
            partial, segment = partials + cast(worker, i64) * span, partials + (workers + worker) * span
            if span > 0:
                for column, count in chunks(span, lanes):
                    floats.store(partial + column, splat(0.0), count)
                    floats.store(segment + column, splat(0.0), count)
            for row in share_of(rows, workers).on(worker):
                if row < rows:
                    this_grad, this_x = grad + row_offset(row, *grad_rows), x + row_offset(row, *x_rows)
                    added, this_dx = residual + row_offset(row, *residual_rows), dx + cast(row, i64) * width
                    differentiate_row(
                        this_grad, this_x, weight, added, statistics + row, this_dx, segment, eps, streams
                    )
                    if span > 0 and row % _SEGMENT_ROWS == _SEGMENT_ROWS - 1:
                        move_segment(partial, segment)
            if span > 0:
                move_segment(partial, segment)
            outputs.finish(streams)

    @script
    def sum_over(workers: i64, partials: ~f32, count: i32) -> vec:
        sums = splat(0.0)
        for worker in range(workers):
            sums += floats.load(partials + cast(worker, i64) * span, count)
        return sums

    @script
    def sum_partials(dweight: weights.pointer, partials: ~f32, dbias: biases.pointer, workers: i64):
        for column, count in chunks(width, lanes):
            if weighted:
                weights.store(dweight + column, sum_over(workers, partials + column, count), count)
            if biased:
                biases.store(dbias + column, sum_over(workers, partials + bias_start + column, count), count)

    return [rms_norm_backward, sum_partials] if span else [rms_norm_backward]
