"""A rule on CUDA. A block takes one chunk, 16 bytes an access where its tensors are aligned, else value by value."""

from hidet.ir.expr import Expr
from hidet.lang import attrs, cast, f32, i32, i64, meta, register_tensor, repeat, spatial, u32
from hidet.lang.cuda import blockIdx, threadIdx

from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cuda.elements import Elements
from _hpex_kernels.lib.cuda.fp8 import Fp8Elements
from _hpex_kernels.lib.cuda.reduce import reduce_threads
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.lib.table import Table, pointer_to
from _hpex_kernels.multi_tensor.formula import Formula
from _hpex_kernels.multi_tensor.noise import first_counter, scrambler, share_of_column
from _hpex_kernels.multi_tensor.remainder import CudaRemainders
from _hpex_kernels.multi_tensor.schedule import CudaSchedule, Problem
from _hpex_kernels.multi_tensor.table import address, chunks_of, field, find_row

_ELEMENTS = dict.fromkeys(FORMATS, Fp8Elements) | {"int16": CudaRemainders}
_COMBINING_THREADS = 256
_LEAST_RESIDENT_THREADS = 512  # left to choose, ptxas spills a few registers to fit one more block


def _sweeper(problem: Problem, formula: Formula, schedule: CudaSchedule, lanes: int):
    """A function that applies the rule to the elements from `begin` to `end`, which are whole vectors of `lanes`."""
    streams = [_ELEMENTS.get(dtype, Elements)(dtype, lanes) for dtype in problem.stream_dtypes]
    written, measures, scramble = len(formula.rule.written), formula.rule.measures, scrambler(u32)
    ways, threads = schedule.ways, schedule.threads
    tile = repeat(ways, 1, attrs="uu") * spatial(1, threads)

    def at(starts: Expr, column: int, i: Expr) -> Expr:
        return cast(pointer_to(starts[column]), streams[column].pointer) + i

    @script
    def update(loaded: ~f32, totals: ~f32, scalars: ~f32):
        values, results = register_tensor(f32, [len(streams)]), register_tensor(f32, [formula.result_count])
        for lane in unrolled(lanes):
            for column in meta.range(len(streams)):
                values[column] = loaded[column * lanes + lane]
            formula.apply(results, values, scalars)
            for column in meta.range(written):
                loaded[column * lanes + lane] = results[column]
            for measure in meta.range(measures):
                totals[measure] = formula.combine(totals[measure], results[written + measure])

    @script
    def store(starts: ~i64, i: i32, updated: ~f32, counter: u32):
        noise = register_tensor(u32, [lanes])
        for column in meta.range(written):
            if formula.stochastic[column]:
                for lane in unrolled(lanes):
                    noise[lane] = share_of_column(scramble(counter + cast(i + lane, u32)), column)
                streams[column].store(at(starts, column, i), updated + column * lanes, noise)
            else:
                streams[column].store(at(starts, column, i), updated + column * lanes)

    @script
    def sweep(starts: ~i64, begin: i32, end: i32, totals: ~f32, scalars: ~f32, counter: u32):
        loaded = register_tensor(f32, [ways, len(streams), lanes])
        while begin < end:
            # Every load comes first: the compiler cannot tell that a store leaves the next vector alone.
            for way, thread in tile.on(threadIdx.x):
                i = begin + (way * threads + thread) * lanes
                if i < end:
                    for column in meta.range(len(streams)):
                        streams[column].load(~loaded[way, column, 0], at(starts, column, i))
            for way, thread in tile.on(threadIdx.x):
                i = begin + (way * threads + thread) * lanes
                if i < end:
                    update(~loaded[way, 0, 0], totals, scalars)
                    store(starts, i, ~loaded[way, 0, 0], counter)
            begin += ways * threads * lanes

    return sweep


def _combine_partials(problem: Problem, formula: Formula, chunk_size: int):
    """A block takes one row."""
    measures, threads = formula.rule.measures, _COMBINING_THREADS
    reduce = reduce_threads(formula.combine, threads, groups=1)

    @script
    def combine_partials(table: Table(problem.table_words), partials: ~f32, found: ~f32, rows: i64):
        attrs.cuda.grid_dim = rows
        attrs.cuda.block_dim = threads
        row = cast(blockIdx.x, i32)
        first, count = field("first_chunk", table, rows, row), chunks_of(chunk_size, table, rows, row)
        for measure in range(measures):
            total = 0.0
            for chunk in (repeat(ceil_div(count, threads), attrs="u4") * spatial(threads)).on(threadIdx.x):
                if chunk < count:
                    total = formula.combine(total, partials[(first + chunk) * measures + measure])
            total = reduce(total)
            if threadIdx.x == 0:
                found[field("number", table, rows, row) * measures + measure] = total

    return combine_partials


def build(problem: Problem, schedule: CudaSchedule, target: Target):
    formula, chunk_size, item_bytes = Formula(problem, f32), schedule.chunk, problem.item_bytes
    lanes, measures = problem.cuda_lanes, formula.rule.measures
    sweep_vectors, sweep_values = _sweeper(problem, formula, schedule, lanes), _sweeper(problem, formula, schedule, 1)
    reduce = reduce_threads(formula.combine, schedule.threads, groups=1)

    @script
    def apply_rule(
        table: Table(problem.table_words),
        steps_done: ~i32,
        lr: ~f32,
        given: ~f32,
        partials: ~f32,
        found: ~f32,
        rows: i64,
        chunks: i64,
        steps_stride: i64,
        given_stride: i64,
        settings: formula.Settings,
    ):
        attrs.cuda.grid_dim = chunks
        attrs.cuda.block_dim = schedule.threads
        attrs.cuda.min_blocks = _LEAST_RESIDENT_THREADS // schedule.threads
        chunk = cast(blockIdx.x, i32)
        row, scalars = find_row(table, rows, chunk), register_tensor(f32, [formula.scalar_count])
        own_steps = steps_done + field("number", table, rows, row) * steps_stride
        formula.prepare(scalars, table, rows, row, own_steps, lr, given, given_stride, *settings)
        if formula.has_work(scalars):
            start = (chunk - field("first_chunk", table, rows, row)) * chunk_size
            length = cast(smaller(field("size", table, rows, row) - start, i64(chunk_size)), i32)
            starts, counter = register_tensor(i64, [len(item_bytes)]), u32(0)
            in_vectors = length // lanes * lanes
            for column, size in meta.each(enumerate(item_bytes)):
                starts[column] = address(column, table, rows, row) + start * size
                if starts[column] & (lanes * size - 1) != 0:
                    in_vectors = 0
            if any(formula.stochastic):
                counter = first_counter(own_steps, field("number", table, rows, row), start)

            totals = register_tensor(f32, [max(measures, 1)])
            for measure in meta.range(measures):
                totals[measure] = 0.0
            sweep_vectors(starts, 0, in_vectors, totals, scalars, counter)
            sweep_values(starts, in_vectors, length, totals, scalars, counter)
            for measure in meta.range(measures):
                total = reduce(totals[measure])
                if threadIdx.x == 0:
                    partials[cast(chunk, i64) * measures + measure] = total

    return [apply_rule, _combine_partials(problem, formula, chunk_size)] if measures else [apply_rule]
