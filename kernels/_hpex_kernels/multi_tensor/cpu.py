"""A rule on the CPU. Each thread takes the next free chunk, and streams through it two vectors at a time."""

from hidet.ir.expr import Expr
from hidet.lang import cast, f32, f64, i32, i64, meta, register_tensor, repeat, u32

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.fp8 import Fp8Elements
from _hpex_kernels.lib.cpu.loops import chunks as each_vector
from _hpex_kernels.lib.cpu.loops import in_registers, parallel
from _hpex_kernels.lib.cpu.vector import keep_first, prefetch, reduce_lanes, splat, vec
from _hpex_kernels.lib.cpu.words import count_from, words
from _hpex_kernels.lib.fp8 import FORMATS
from _hpex_kernels.lib.lanewise import from_bits, to_bits
from _hpex_kernels.lib.script import script, smaller
from _hpex_kernels.lib.table import Table, pointer_to
from _hpex_kernels.multi_tensor.formula import Formula
from _hpex_kernels.multi_tensor.noise import first_counter, scrambler, share_of_column
from _hpex_kernels.multi_tensor.remainder import CpuRemainders
from _hpex_kernels.multi_tensor.schedule import CpuSchedule, Problem
from _hpex_kernels.multi_tensor.table import address, chunks_of, field, find_row

_ELEMENTS = dict.fromkeys(FORMATS, Fp8Elements) | {"int16": CpuRemainders}
_VECTORS_A_TURN = 2
_HIGH_HALF, _HALF_WIDTH = u32(0xFFFF0000), u32(16)


def _rounded_to_high_half(values: Expr) -> Expr:
    """To nearest even. A NaN's payload comes from a bfloat16 or is empty, so it cannot carry into the sign."""
    return to_bits(values) + u32(0x7FFF) + (to_bits(values) >> _HALF_WIDTH & u32(1))


def _updater(problem: Problem, formula: Formula, schedule: CpuSchedule, target: Target, vectors: int):
    """A function that updates so many vectors of each column together, which hides each one's latency.

    Order means nothing to a rule. So where all columns are bfloat16, two vectors can be their even and their odd
    items, which need no shuffles.
    """
    lanes, written, measures = target.lanes, len(formula.rule.written), formula.rule.measures
    streams = [_ELEMENTS.get(dtype, Elements)(dtype, lanes) for dtype in problem.stream_dtypes]
    interleaved = vectors == 2 and set(problem.stream_dtypes) == {"bfloat16"} and target.arch != "avx512_bf16"
    floats, scramble = Elements("float32", lanes), scrambler(words)
    accumulators = schedule.ways * _VECTORS_A_TURN

    def at(starts: Expr, column: int, i: Expr) -> Expr:
        return cast(pointer_to(starts[column]), streams[column].pointer) + i

    @script
    def update(starts: ~i64, i: i32, count: i32, totals: ~vec, scalars: ~f32, counter: u32):
        values = register_tensor(vec, [vectors, len(streams)])
        results = register_tensor(vec, [vectors, formula.result_count])
        for column, size in meta.each(enumerate(problem.item_bytes)):
            if schedule.prefetch_bytes > 0:
                prefetch(at(starts, column, i + schedule.prefetch_bytes // size))
            if interleaved:
                pairs = to_bits(floats.load(cast(at(starts, column, i), ~f32), lanes))
                values[0, column], values[1, column] = from_bits(pairs << _HALF_WIDTH), from_bits(pairs & _HIGH_HALF)
            else:
                for v in meta.range(vectors):
                    values[v, column] = streams[column].load(at(starts, column, i + v * lanes), count)
        for v in meta.range(vectors):
            formula.apply(~results[v, 0], ~values[v, 0], scalars)
            for measure in meta.range(measures):
                term = keep_first(results[v, written + measure], count, 0.0)
                totals[measure * accumulators + v] = formula.combine(totals[measure * accumulators + v], term)
        for column in meta.range(written):
            if interleaved:
                even, odd = _rounded_to_high_half(results[0, column]), _rounded_to_high_half(results[1, column])
                floats.store(
                    cast(at(starts, column, i), ~f32), from_bits(even >> _HALF_WIDTH | odd & _HIGH_HALF), lanes
                )
            elif formula.stochastic[column]:
                for v in meta.range(vectors):
                    noise = share_of_column(scramble(count_from(counter + cast(i + v * lanes, u32))), column)
                    streams[column].store(at(starts, column, i + v * lanes), results[v, column], noise, count)
            else:
                for v in meta.range(vectors):
                    streams[column].store(at(starts, column, i + v * lanes), results[v, column], count)

    return update


def _sweeper(problem: Problem, formula: Formula, schedule: CpuSchedule, target: Target):
    """A function that applies the rule to `length` elements from `starts`, and leaves its measures in `partial`."""
    lanes, measures, ways = target.lanes, formula.rule.measures, schedule.ways
    accumulators, stride = ways * _VECTORS_A_TURN, lanes * _VECTORS_A_TURN
    update_turn, update_one = (_updater(problem, formula, schedule, target, n) for n in (_VECTORS_A_TURN, 1))
    reduce = reduce_lanes(formula.combine, lanes, accumulators)

    @script
    def sweep(starts: ~i64, length: i32, scalars: ~f32, counter: u32, partial: ~f32):
        totals = register_tensor(vec, [max(measures, 1), accumulators])
        for measure, accumulator in in_registers(max(measures, 1), accumulators):
            totals[measure, accumulator] = splat(0.0)
        turns = length // (ways * stride)
        for turn, way in repeat(turns, ways, attrs=".u+").on(0):
            update_turn(
                starts, (way * turns + turn) * stride, lanes, ~totals[0, way * _VECTORS_A_TURN], scalars, counter
            )
        done = turns * ways * stride
        for i, count in each_vector(length - done, lanes):
            update_one(starts, done + i, count, ~totals[0, 0], scalars, counter)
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


def build(problem: Problem, schedule: CpuSchedule, target: Target):
    formula, chunk_size, item_bytes = Formula(problem, vec), schedule.chunk, problem.item_bytes
    sweep, measures = _sweeper(problem, formula, schedule, target), formula.rule.measures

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
        for chunk in parallel(chunks, uneven=True):
            row, scalars = find_row(table, rows, chunk), register_tensor(f32, [formula.scalar_count])
            own_steps = steps_done + field("number", table, rows, row) * steps_stride
            formula.prepare(scalars, table, rows, row, own_steps, lr, given, given_stride, *settings)
            if formula.has_work(scalars):
                start = (chunk - field("first_chunk", table, rows, row)) * chunk_size
                length = cast(smaller(field("size", table, rows, row) - start, i64(chunk_size)), i32)
                starts, counter = register_tensor(i64, [len(item_bytes)]), u32(0)
                for column, size in meta.each(enumerate(item_bytes)):
                    starts[column] = address(column, table, rows, row) + start * size
                if any(formula.stochastic):
                    counter = first_counter(own_steps, field("number", table, rows, row), start)
                sweep(starts, length, scalars, counter, partials + cast(chunk, i64) * measures)

    return [apply_rule, _combine_partials(problem, formula, chunk_size)] if measures else [apply_rule]
