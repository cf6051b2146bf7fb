"""The norms on CUDA. A row is read once, and held in its threads' registers until it is written."""

from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, repeat, shared_tensor, spatial, u32
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.kernel import Dtype, Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import WARP, add
from _hpex_kernels.lib.cuda.row_reader import RowReader
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.rms_norm.maths import centered_squares, input_gradient, inverse_rms, offset_weight, projection
from _hpex_kernels.rms_norm.schedule import Problem
from _hpex_kernels.row_schedule import CudaRows

_MOST_GAIN_SLOTS = 8  # a thread that holds more of a row has no registers for as much of the weight


def _elements(lanes: int, *dtypes: Dtype | None) -> list[Elements]:
    return [Elements(dtype or "float32", lanes) for dtype in dtypes]


def _ones(count: int):
    """A function that starts the gains, which stay so if there is no weight."""

    @script
    def fill(gains: ~f32):
        for i in unrolled(count):
            gains[i] = 1.0

    return fill


def _summing_reader(problem: Problem, tile: RowTile):
    """A reader of the input and any residual, and `unpack(values, packed, slot)`, which gives their rounded sum."""
    lanes, adds = tile.lanes, problem.residual is not None
    inputs, residuals, items = _elements(lanes, problem.input, problem.residual, problem.sum)
    reader = RowReader(tile, inputs, residuals if adds else None)

    @script
    def unpack(values: ~f32, packed: ~u32, slot: i32):
        added, rounded = register_tensor(f32, [lanes]), register_tensor(u32, [4])
        reader.unpack(values, added, packed, slot)
        if adds:
            for i in unrolled(lanes):
                added[i] += values[i]
            items.store(cast(rounded, items.pointer), added)
            items.load(values, cast(rounded, items.pointer))

    return reader, unpack


def forward(problem: Problem, schedule: CudaRows, target: Target):
    width, lanes, centered = problem.width, schedule.lanes, problem.centered
    weighted, biased, adds = problem.weight is not None, problem.bias is not None, problem.residual is not None
    inputs, residuals, items = _elements(lanes, problem.input, problem.residual, problem.sum)
    weights, biases, outputs = _elements(lanes, problem.weight, problem.bias, problem.output)
    tile, offset = RowTile(schedule, width), problem.offset if weighted else 0.0
    x_reader, unpack = _summing_reader(problem, tile)
    gain_reader = RowReader(tile, weights if weighted else None, biases if biased else None)
    fill_ones, total, stores_r = _ones(lanes), tile.reducer(add), problem.statistics
    has_room_for_gains = tile.slots * (1 + biased + adds) <= _MOST_GAIN_SLOTS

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
        attrs.cuda.grid_dim = ceil_div(rows, tile.rows)
        attrs.cuda.block_dim = tile.block_threads
        packed_x, packed_gains = x_reader.registers(), gain_reader.registers()
        values = register_tensor(f32, tile.registers)
        gain, shift = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        row = blockIdx.x * tile.rows + tile.row
        source = x + row_offset(tile.row_to_read(row, rows), *x_rows)
        added = residual + row_offset(tile.row_to_read(row, rows), *residual_rows)
        if tile.held:
            x_reader.fetch(packed_x, source, added, 0, 0, width)
            if has_room_for_gains:  # they arrive during the reduction
                gain_reader.fetch(packed_gains, weight, bias, 0, 0, width)
            for slot, _ in tile.chunks(width):
                unpack(~values[slot, 0], packed_x, slot)

        center = 0.0
        if centered:
            for start in tile.batches(0, width):
                if not tile.held:
                    x_reader.fetch(packed_x, source, added, start, 0, width)
                for slot, _ in tile.chunks(width, start):
                    if not tile.held:
                        unpack(~values[slot, 0], packed_x, slot)
                    for i in unrolled(lanes):
                        center += values[slot, i]
            center = total(center) * (1 / width)

        squares, rest = 0.0, 0.0
        for start in tile.batches(0, width):
            if not tile.held:
                x_reader.fetch(packed_x, source, added, start, 0, width)
            for slot, _ in tile.chunks(width, start):
                if not tile.held:
                    unpack(~values[slot, 0], packed_x, slot)
                for i in unrolled(lanes):
                    squares += (values[slot, i] - center) * (values[slot, i] - center)
                    if centered:
                        rest += values[slot, i] - center
        squares = total(squares)
        if centered:
            rest = total(rest) / float(width)
            squares = centered_squares(squares, rest, width)
        r = inverse_rms(squares, width, eps)

        if row < rows:
            if stores_r and tile.member == 0:
                statistics[row] = r
            fill_ones(gain)
            for start in tile.batches(0, width):
                if not tile.held:
                    x_reader.fetch(packed_x, source, added, start, 0, width)
                    if has_room_for_gains:
                        gain_reader.fetch(packed_gains, weight, bias, start, 0, width)
                for slot, column in tile.chunks(width, start):
                    if not tile.held:
                        unpack(~values[slot, 0], packed_x, slot)
                    if adds:
                        items.store(summed + cast(row, i64) * width + column, ~values[slot, 0])
                    if has_room_for_gains:
                        gain_reader.unpack(gain, shift, packed_gains, slot)
                    else:
                        if weighted:
                            weights.load(gain, weight + column)
                        if biased:
                            biases.load(shift, bias + column)
                    for i in unrolled(lanes):
                        values[slot, i] = (values[slot, i] - center - rest) * r * offset_weight(gain[i], offset)
                        if biased:
                            values[slot, i] += shift[i]
                    outputs.store(y + cast(row, i64) * width + column, ~values[slot, 0])

    return [rms_norm]


def backward(problem: Problem, schedule: CudaRows, target: Target):
    """Each of `workers` blocks takes rows in turn and sums the parameters' gradients over them, with no atomics.

    Few blocks fit on a multiprocessor, and only one if the row is wide. So a block that holds its row loads the next
    while it works on this one, and memory is not idle during the reductions.
    """
    width, lanes, centered = problem.width, schedule.lanes, problem.centered
    weighted, biased, adds = problem.weight is not None, problem.bias is not None, problem.residual is not None
    inputs, weights, biases, grads = _elements(lanes, problem.input, problem.weight, problem.bias, problem.output)
    floats, tile, offset = Elements("float32", lanes), RowTile(schedule, width), problem.offset if weighted else 0.0
    reader, gain_reader = RowReader(tile, inputs, grads), RowReader(tile, weights if weighted else None)
    residual_reader = RowReader(tile, inputs if adds else None)
    fill_ones, total = _ones(lanes), tile.reducer(add)
    store_partial, is_given_r = _partial_storer(tile, width), problem.statistics
    parameters, of_bias = problem.parameters, int(weighted)  # the weight's sums come first
    sums_in_memory, sums_in_registers = (0, parameters) if tile.held else (parameters, 0)

    @script
    def fetch(
        packed: ~u32, row: i32, start: i32, x: inputs.pointer, grad: grads.pointer, x_rows: Rows, grad_rows: Rows
    ):
        reader.fetch(packed, x + row_offset(row, *x_rows), grad + row_offset(row, *grad_rows), start, 0, width)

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
        attrs.cuda.grid_dim = workers
        attrs.cuda.block_dim = tile.block_threads
        packed, packed_gains, packed_residual = reader.registers(), gain_reader.registers(), residual_reader.registers()
        values, incoming = register_tensor(f32, tile.registers), register_tensor(f32, tile.registers)
        sums = register_tensor(f32, [2, tile.slots, lanes])
        gain, added = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        fill_ones(gain)
        partial = partials + cast(blockIdx.x, i64) * (parameters * width)
        for start in tile.batches(0, width):
            for slot, column in tile.chunks(width, start):
                for i in unrolled(lanes):
                    sums[0, slot, i], sums[1, slot, i] = 0.0, 0.0
                for which in meta.range(sums_in_memory):
                    floats.store(partial + which * width + column, ~sums[which, slot, 0])

        first_row = blockIdx.x * tile.rows
        if tile.held:
            fetch(packed, tile.row_to_read(first_row + tile.row, rows), 0, x, grad, *x_rows, *grad_rows)
            gain_reader.fetch(packed_gains, weight, 0, 0, width)
        while first_row < rows:
            row = first_row + tile.row
            read_row = tile.row_to_read(row, rows)
            first_row += cast(workers, i32) * tile.rows
            r = 0.0
            if is_given_r:
                r = statistics[read_row]
            if tile.held:
                residual_reader.fetch(packed_residual, residual + row_offset(read_row, *residual_rows), 0, 0, width)

            center = 0.0
            if centered:
                for start in tile.batches(0, width):
                    if not tile.held:
                        fetch(packed, read_row, start, x, grad, *x_rows, *grad_rows)
                    for slot, _ in tile.chunks(width, start):
                        reader.unpack(~values[slot, 0], ~incoming[slot, 0], packed, slot)
                        for i in unrolled(lanes):
                            center += values[slot, i]
                center = total(center) * (1 / width)

            squares, products, rest, mean_u = 0.0, 0.0, 0.0, 0.0
            for start in tile.batches(0, width):
                if not tile.held:
                    fetch(packed, read_row, start, x, grad, *x_rows, *grad_rows)
                    gain_reader.fetch(packed_gains, weight, start, 0, width)
                for slot, _ in tile.chunks(width, start):
                    if not (centered and tile.held):
                        reader.unpack(~values[slot, 0], ~incoming[slot, 0], packed, slot)
                    gain_reader.unpack(gain, packed_gains, slot)
                    for i in unrolled(lanes):
                        c = values[slot, i] - center
                        squares += c * c
                        u = incoming[slot, i] * offset_weight(gain[i], offset)
                        products += u * c
                        if centered:
                            rest += c
                            mean_u += u
            if tile.held and first_row < rows:
                fetch(packed, tile.row_to_read(first_row + tile.row, rows), 0, x, grad, *x_rows, *grad_rows)
            if centered:
                rest, mean_u = total(rest) / float(width), total(mean_u) / float(width)
                r = inverse_rms(centered_squares(total(squares), rest, width), width, eps)
            elif not is_given_r:
                r = inverse_rms(total(squares), width, eps)
            projected = projection(total(products), r, width)
            if centered:
                projected -= rest * mean_u * r * r

            if row < rows:
                for start in tile.batches(0, width):
                    if not tile.held:
                        fetch(packed, row, start, x, grad, *x_rows, *grad_rows)
                        gain_reader.fetch(packed_gains, weight, start, 0, width)
                        residual_reader.fetch(
                            packed_residual, residual + row_offset(row, *residual_rows), start, 0, width
                        )
                    for which in meta.range(sums_in_memory):
                        for slot, column in tile.chunks(width, start):
                            floats.load(~sums[which, slot, 0], partial + which * width + column)
                    for slot, column in tile.chunks(width, start):
                        if not tile.held:
                            reader.unpack(~values[slot, 0], ~incoming[slot, 0], packed, slot)
                        gain_reader.unpack(gain, packed_gains, slot)
                        residual_reader.unpack(added, packed_residual, slot)
                        for i in unrolled(lanes):
                            c, u = values[slot, i] - center - rest, incoming[slot, i] * offset_weight(gain[i], offset)
                            if weighted:
                                sums[0, slot, i] += incoming[slot, i] * (c * r)
                            if biased:
                                sums[of_bias, slot, i] += incoming[slot, i]
                            values[slot, i] = input_gradient(u - mean_u, c, r, projected)
                            if adds:
                                values[slot, i] += added[i]
                        inputs.store(dx + cast(row, i64) * width + column, ~values[slot, 0])
                        for which in meta.range(sums_in_memory):
                            floats.store(partial + which * width + column, ~sums[which, slot, 0])

        for which in meta.range(sums_in_registers):
            if which > 0:
                syncthreads()  # the call before may still be reading its shared memory
            store_partial(partial + which * width, ~sums[which, 0, 0])

    return [rms_norm_backward, _sum_partials(problem)] if parameters else [rms_norm_backward]


def _partial_storer(tile: RowTile, width: int):
    """A function that adds up the sums held by the rows of a block, and stores them as one row."""
    lanes, threads = min(tile.lanes, access_lanes("float32")), tile.block_threads
    chunks, floats = Elements("float32", tile.lanes), Elements("float32", lanes)

    @script
    def store_partial(partial: ~f32, sums: ~f32):
        if tile.rows == 1:
            for slot, column in tile.chunks(width):
                chunks.store(partial + column, sums + slot * tile.lanes)
        else:
            of_row = shared_tensor(f32, [tile.rows, width])
            for slot, column in tile.chunks(width):
                chunks.store(~of_row[tile.row, column], sums + slot * tile.lanes)
            syncthreads()
            totals, terms = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
            for chunk in (repeat(ceil_div(width, threads * lanes)) * spatial(threads)).on(threadIdx.x):
                if chunk * lanes < width:
                    for i in unrolled(lanes):
                        totals[i] = 0.0
                    for row in range(tile.rows):
                        floats.load(terms, ~of_row[row, chunk * lanes])
                        for i in unrolled(lanes):
                            totals[i] += terms[i]
                    floats.store(partial + chunk * lanes, totals)

    return store_partial


def _sum_partials(problem: Problem):
    """A block takes 32 columns, which are one line of each row. Each team of its threads takes a part of the rows."""
    width, threads, lanes = problem.width, 512, min(problem.cuda_lanes, access_lanes("float32"))
    floats, (weights, biases) = Elements("float32", lanes), _elements(1, problem.weight, problem.bias)
    blocks, span, weighted = ceil_div(width, WARP), problem.parameters * width, problem.weight is not None
    biased = problem.bias is not None
    team_threads = WARP // lanes
    teams = threads // team_threads

    @script
    def sum_partials(dweight: weights.pointer, partials: ~f32, dbias: biases.pointer, workers: i64):
        attrs.cuda.grid_dim = blocks * problem.parameters
        attrs.cuda.block_dim = threads
        of_team = shared_tensor(f32, [teams, WARP])
        sums, terms = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        team, place = threadIdx.x // team_threads, threadIdx.x % team_threads * lanes
        which, first = blockIdx.x // blocks, blockIdx.x % blocks * WARP
        for i in unrolled(lanes):
            sums[i] = 0.0
        for worker in (repeat(ceil_div(cast(workers, i32), teams), attrs="u4") * spatial(teams)).on(team):
            if worker < workers and first + place < width:
                floats.load(terms, partials + cast(worker, i64) * span + which * width + first + place)
                for i in unrolled(lanes):
                    sums[i] += terms[i]
        floats.store(~of_team[team, place], sums)
        syncthreads()
        if threadIdx.x < WARP and first + threadIdx.x < width:
            column_sum = 0.0
            for other in range(teams):
                column_sum += of_team[other, threadIdx.x]
            if not biased or (weighted and which == 0):
                weights.store(dweight + first + threadIdx.x, ~column_sum)
            else:
                biases.store(dbias + first + threadIdx.x, ~column_sum)

    return sum_partials
