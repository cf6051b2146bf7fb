"""A rule on the CPU. Each thread takes the next free chunk, and streams through it one vector at a time."""

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, f64, i32, i64, meta, register_tensor, u32

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.fp8 import Fp8Elements
from _hpex_kernels.lib.cpu.loops import chunks as vectors
from _hpex_kernels.lib.cpu.loops import parallel
from _hpex_kernels.lib.cpu.vector import keep_first, reduce_lanes, splat, vec
from _hpex_kernels.lib.cpu.words import count_from, words
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.script import script, smaller, unrolled
from _hpex_kernels.lib.table import Table, pointer_to
from _hpex_kernels.multi_tensor.formula import Formula
from _hpex_kernels.multi_tensor.noise import first_counter, scrambler, share_of_column
from _hpex_kernels.multi_tensor.schedule import Problem, Schedule
from _hpex_kernels.multi_tensor.table import address, chunks_of, field, find_row


def _sweeper(problem: Problem, formula: Formula, lanes: int, ways: int):
    """A function that applies the rule to `length` elements from `starts`, and leaves its measures in `partial`."""
    streams = [(Fp8Elements if dtype in FORMATS else Elements)(dtype, lanes) for dtype in problem.stream_dtypes]
    written, measures = len(formula.rule.written), formula.rule.measures
    scramble, reduce = scrambler(words), reduce_lanes(formula.combine, lanes, ways)

    def at(starts: Expr, column: int, i: Expr) -> Expr:
        return cast(pointer_to(starts[column]), streams[column].pointer) + i

    @script
    def sweep(starts: ~i64, length: i32, scalars: ~f32, counter: u32, partial: ~f32):
        values, results = register_tensor(vec, [len(streams)]), register_tensor(vec, [formula.result_count])
        totals = register_tensor(vec, [max(measures, 1), ways])
        for measure, way in unrolled(max(measures, 1), ways):
            totals[measure, way] = splat(0.0)
        for way, i, count in vectors(length, lanes, ways):
            for column in meta.range(len(streams)):
                values[column] = streams[column].load(at(starts, column, i), count)
            formula.apply(results, values, scalars)
            for column in meta.range(written):
                if formula.stochastic[column]:
                    noise = share_of_column(scramble(count_from(counter + cast(i, u32))), column)
                    streams[column].store(at(starts, column, i), results[column], noise, count)
                else:
                    streams[column].store(at(starts, column, i), results[column], count)
            for measure in meta.range(measures):
                term = keep_first(results[written + measure], count, 0.0)
                totals[measure, way] = formula.combine(totals[measure, way], term)
        for measure in meta.range(measures):
            partial[measure] = reduce(~totals[measure, 0])

    return sweep


def _combine_partials(problem: Problem, formula: Formula, chunk_size: int):
    measures, summed = formula.rule.measures, formula.rule.combine == "sum"
    accumulator = f64 if summed else f32  # a long row has thousands of chunks

    @script
    def combine_partials(table: Table(problem.table_words), partials: ~f32, found: ~f32, rows: i64):
        for row in range(rows):
            first = partials + field("first_chunk", table, rows, row) * measures
            for measure in range(measures):
                total = cast(0.0, accumulator)
                for chunk in range(chunks_of(chunk_size, table, rows, row)):
                    total = formula.combine(total, first[chunk * measures + measure])
                found[field("number", table, rows, row) * measures + measure] = cast(total, f32)

    return combine_partials


def build(problem: Problem, schedule: Schedule, target: Target):
    formula, chunk_size, item_bytes = Formula(problem, vec), schedule.chunk, problem.item_bytes
    sweep, measures = _sweeper(problem, formula, target.lanes, schedule.ways), formula.rule.measures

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
        given_stride: i64,
        settings: formula.Settings,
    ):
        for chunk in parallel(chunks, uneven=True):
            row, scalars = find_row(table, rows, chunk), register_tensor(f32, [formula.scalar_count])
            formula.prepare(scalars, table, rows, row, steps_done, lr, given, given_stride, *settings)
            if formula.has_work(scalars):
                start = (chunk - field("first_chunk", table, rows, row)) * chunk_size
                length = cast(smaller(field("size", table, rows, row) - start, i64(chunk_size)), i32)
                starts, counter = register_tensor(i64, [len(item_bytes)]), u32(0)
                for column, size in meta.each(enumerate(item_bytes)):
                    starts[column] = address(column, table, rows, row) + start * size
                if any(formula.stochastic):
                    counter = first_counter(steps_done, field("number", table, rows, row), start)
                sweep(starts, length, scalars, counter, partials + cast(chunk, i64) * measures)

    return [apply_rule, _combine_partials(problem, formula, chunk_size)] if measures else [apply_rule]
