"""RMSNorm on CUDA. A row is read once, and held in its threads' registers until it is written."""

from hidet.lang import attrs, cast, f32, i32, i64, register_tensor, repeat, shared_tensor, spatial, u32
from hidet.lang.cuda import blockIdx, syncthreads, threadIdx

from _hpex_kernels.kernel import Target, access_lanes, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.reduce import WARP, add
from _hpex_kernels.lib.cuda.row_reader import RowReader
from _hpex_kernels.lib.cuda.row_tile import RowTile
from _hpex_kernels.lib.rows import Rows, row_offset
from _hpex_kernels.lib.script import script, unrolled
from _hpex_kernels.rms_norm.maths import input_gradient, inverse_rms, projection
from _hpex_kernels.rms_norm.schedule import Problem
from _hpex_kernels.row_schedule import CudaRows

_MOST_GAIN_SLOTS = 8  # a thread that holds more of a row has no registers for as much of the weight


def _elements(problem: Problem, lanes: int) -> list[Elements]:
    assert not (problem.centered or problem.bias or problem.residual or problem.offset), "only on the CPU"
    return [Elements(dtype or "float32", lanes) for dtype in (problem.input, problem.weight, problem.output)]


def _ones(count: int):
    """A function that starts the gains, which stay so if there is no weight."""

    @script
    def fill(gains: ~f32):
        for i in unrolled(count):
            gains[i] = 1.0

    return fill


def forward(problem: Problem, schedule: CudaRows, target: Target):
    width, lanes, weighted = problem.width, schedule.lanes, problem.weight is not None
    inputs, weights, outputs = _elements(problem, lanes)
    tile = RowTile(schedule, width)
    x_reader, gain_reader = RowReader(tile, inputs), RowReader(tile, weights if weighted else None)
    fill_ones, total, stores_r = _ones(lanes), tile.reducer(add), problem.statistics
    has_room_for_gains = tile.slots <= _MOST_GAIN_SLOTS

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
        attrs.cuda.grid_dim = ceil_div(rows, tile.rows)
        attrs.cuda.block_dim = tile.block_threads
        packed_x, packed_gains = x_reader.registers(), gain_reader.registers()
        values, gain = register_tensor(f32, tile.registers), register_tensor(f32, [lanes])
        row = blockIdx.x * tile.rows + tile.row
        source = x + row_offset(tile.row_to_read(row, rows), *x_rows)

        squares = 0.0
        for start in tile.batches(0, width):
            x_reader.fetch(packed_x, source, start, 0, width)
            if tile.held and has_room_for_gains:  # they arrive during the reduction
                gain_reader.fetch(packed_gains, weight, 0, 0, width)
            for slot, _ in tile.chunks(width, start):
                x_reader.unpack(~values[slot, 0], packed_x, slot)
                for i in unrolled(lanes):
                    squares += values[slot, i] * values[slot, i]
        r = inverse_rms(total(squares), width, eps)

        if row < rows:
            if stores_r and tile.member == 0:
                statistics[row] = r
            fill_ones(gain)
            for start in tile.batches(0, width):
                if not tile.held:
                    x_reader.fetch(packed_x, source, start, 0, width)
                    gain_reader.fetch(packed_gains, weight, start, 0, width)
                for slot, column in tile.chunks(width, start):
                    if not tile.held:
                        x_reader.unpack(~values[slot, 0], packed_x, slot)
                    if has_room_for_gains:
                        gain_reader.unpack(gain, packed_gains, slot)
                    elif weighted:
                        weights.load(gain, weight + column)
                    for i in unrolled(lanes):
                        values[slot, i] = values[slot, i] * r * gain[i]
                    outputs.store(y + cast(row, i64) * width + column, ~values[slot, 0])

    return [rms_norm]


def backward(problem: Problem, schedule: CudaRows, target: Target):
    """Each of `workers` blocks takes rows in turn and sums the weight's gradient over them, with no atomics.

    Few blocks fit on a multiprocessor, and only one if the row is wide. So a block that holds its row loads the next
    while it works on this one, and memory is not idle during the reductions.
    """
    width, lanes, weighted = problem.width, schedule.lanes, problem.weight is not None
    inputs, weights, grads = _elements(problem, lanes)
    floats, tile = Elements("float32", lanes), RowTile(schedule, width)
    reader, gain_reader = RowReader(tile, inputs, grads), RowReader(tile, weights if weighted else None)
    fill_ones, total = _ones(lanes), tile.reducer(add)
    store_partial, is_given_r = _partial_storer(tile, width), problem.statistics
    sums_in_memory, sums_in_registers = weighted and not tile.held, weighted and tile.held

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
        rows: i64,
        workers: i64,
        grad_rows: Rows,
        x_rows: Rows,
        eps: f32,
    ):
        attrs.cuda.grid_dim = workers
        attrs.cuda.block_dim = tile.block_threads
        packed, packed_gains = reader.registers(), gain_reader.registers()
        values, incoming, sums = [register_tensor(f32, tile.registers) for _ in [0, 1, 2]]
        gain = register_tensor(f32, [lanes])
        fill_ones(gain)
        partial = partials + cast(blockIdx.x, i64) * width
        for start in tile.batches(0, width):
            for slot, column in tile.chunks(width, start):
                for i in unrolled(lanes):
                    sums[slot, i] = 0.0
                if sums_in_memory:
                    floats.store(partial + column, ~sums[slot, 0])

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

            squares, products = 0.0, 0.0
            for start in tile.batches(0, width):
                if not tile.held:
                    fetch(packed, read_row, start, x, grad, *x_rows, *grad_rows)
                    gain_reader.fetch(packed_gains, weight, start, 0, width)
                for slot, _ in tile.chunks(width, start):
                    reader.unpack(~values[slot, 0], ~incoming[slot, 0], packed, slot)
                    gain_reader.unpack(gain, packed_gains, slot)
                    for i in unrolled(lanes):
                        squares += values[slot, i] * values[slot, i]
                        products += incoming[slot, i] * gain[i] * values[slot, i]
            if tile.held and first_row < rows:
                fetch(packed, tile.row_to_read(first_row + tile.row, rows), 0, x, grad, *x_rows, *grad_rows)
            if not is_given_r:
                r = inverse_rms(total(squares), width, eps)
            projected = projection(total(products), r, width)

            if row < rows:
                for start in tile.batches(0, width):
                    if not tile.held:
                        fetch(packed, row, start, x, grad, *x_rows, *grad_rows)
                        gain_reader.fetch(packed_gains, weight, start, 0, width)
                    if sums_in_memory:
                        for slot, column in tile.chunks(width, start):
                            floats.load(~sums[slot, 0], partial + column)
                    for slot, column in tile.chunks(width, start):
                        if not tile.held:
                            reader.unpack(~values[slot, 0], ~incoming[slot, 0], packed, slot)
                        gain_reader.unpack(gain, packed_gains, slot)
                        for i in unrolled(lanes):
                            sums[slot, i] += incoming[slot, i] * (values[slot, i] * r)
                            values[slot, i] = input_gradient(incoming[slot, i] * gain[i], values[slot, i], r, projected)
                        inputs.store(dx + cast(row, i64) * width + column, ~values[slot, 0])
                        if sums_in_memory:
                            floats.store(partial + column, ~sums[slot, 0])

        if sums_in_registers:
            store_partial(partial, sums)

    return [rms_norm_backward, _sum_partials(problem)] if weighted else [rms_norm_backward]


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
    floats, weights = Elements("float32", lanes), Elements(problem.weight or "float32", lanes=1)
    team_threads = WARP // lanes
    teams = threads // team_threads

    @script
    def sum_partials(dweight: weights.pointer, partials: ~f32, workers: i64):
        attrs.cuda.grid_dim = ceil_div(width, WARP)
        attrs.cuda.block_dim = threads
        of_team = shared_tensor(f32, [teams, WARP])
        sums, terms = register_tensor(f32, [lanes]), register_tensor(f32, [lanes])
        team, place, first = threadIdx.x // team_threads, threadIdx.x % team_threads * lanes, blockIdx.x * WARP
        for i in unrolled(lanes):
            sums[i] = 0.0
        for worker in (repeat(ceil_div(cast(workers, i32), teams), attrs="u4") * spatial(teams)).on(team):
            if worker < workers and first + place < width:
                floats.load(terms, partials + cast(worker, i64) * width + first + place)
                for i in unrolled(lanes):
                    sums[i] += terms[i]
        floats.store(~of_team[team, place], sums)
        syncthreads()
        if threadIdx.x < WARP and first + threadIdx.x < width:
            column_sum = 0.0
            for other in range(teams):
                column_sum += of_team[other, threadIdx.x]
            weights.store(dweight + first + threadIdx.x, ~column_sum)

    return sum_partials
