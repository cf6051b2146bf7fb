"""Pooling on the CPU. A task is a run of segments, cut so that each has about as many segments plus indices."""

from hidet.ir.func import Function
from hidet.lang import cast, i32, i64, meta, register_tensor

from _hpex_kernels.embedding.bags import key_of
from _hpex_kernels.embedding.cpu.panel import Panel
from _hpex_kernels.embedding.cpu.queues import COUNTERS, MOST_QUEUES, fill_queues, next_task
from _hpex_kernels.embedding.pooling import NOBODY, Call, Pooling
from _hpex_kernels.embedding.schedule import CpuPool, PoolProblem
from _hpex_kernels.kernel import Target, ceil_div
from _hpex_kernels.lib.cpu.elements import Elements
from _hpex_kernels.lib.cpu.loops import parallel, thread_count
from _hpex_kernels.lib.cpu.streaming import Output
from _hpex_kernels.lib.script import larger, script, smaller

_MARKED_AT_ONCE = 4096


def _offsets_stage(pooling: Pooling) -> Function:
    """Finds where each row's entries start. Neither loop branches on the entries, which no CPU could predict."""
    find_entry = pooling.reader.searcher(lambda bags, count, row: key_of(bags.indices[count - 1]) < row)

    @script
    def mark_rows(parameters: pooling.type):
        bags = Call.of(parameters).bags
        bags.offsets[0] = 0
        for task in parallel(ceil_div(bags.segments, _MARKED_AT_ONCE), uneven=True):
            row = task * _MARKED_AT_ONCE
            rows = smaller(cast(bags.segments, i32) - row, i32(_MARKED_AT_ONCE))
            first = find_entry(row, 0, cast(bags.positions, i32) + 1, *bags)
            end = find_entry(row + rows, first, cast(bags.positions, i32) + 1, *bags)
            ends = bags.offsets + 1
            if end - first > 32 * rows:  # searching is quicker, and does not walk through a long segment
                for step in range(rows):
                    ends[row + step] = find_entry(row + step + 1, first, end + 1, *bags)
            else:
                for step in range(rows):
                    ends[row + step] = first
                for step in range(end - first):
                    ends[key_of(bags.indices[first + step])] = first + step + 1
                for step in range(rows):
                    first = larger(first, ends[row + step])
                    ends[row + step] = first

    return mark_rows


def _tile_stage(pooling: Pooling, panels: list[Panel], level: int) -> Function:
    poolers, size = [(panel.width, panel.tile_pooler(level)) for panel in panels], pooling.tile_size(level)
    at_once = 1 if level else 4

    @script
    def pool_tiles(parameters: pooling.type):
        bags = Call.of(parameters).bags
        count = cast(pooling.tile_count(bags, level), i32)
        if count > 0:
            for task in parallel(ceil_div(count, at_once), uneven=True):
                for step in range(smaller(count - task * at_once, i32(at_once))):
                    number = task * at_once + step
                    owner = pooling.find_owner(number * size, size, *bags)
                    if owner != NOBODY:
                        table = pooling.find_table(owner, *bags)
                        for width, pool_tile in meta.each(poolers):
                            if bags.field("panel", table) == width:
                                pool_tile(table, owner, number, *parameters)

    return pool_tiles


def _segment_stage(pooling: Pooling, panels: list[Panel], output: Output, span: int) -> Function:
    poolers = [(panel.width, panel.segment_pooler(output)) for panel in panels]
    find_edge = pooling.reader.searcher(lambda bags, segment, work: bags.offset(segment) <= work - segment)

    @script
    def pool_task(task: i32, tasks: i64, streams: bool, parameters: pooling.type):
        bags = Call.of(parameters).bags
        segments, work = cast(bags.segments, i32), cast(task, i64) * span
        first = 0 if task == 0 else find_edge(work, 0, segments, *bags)
        end = segments if task + 1 == tasks else find_edge(work + span, 0, segments, *bags)
        while first < end:
            table = pooling.find_table(first, *bags)
            stop = smaller(end, pooling.end_of(bags, table))
            for width, pool_run in meta.each(poolers):
                if bags.field("panel", table) == width:
                    pool_run(table, first, stop, streams, *parameters)
            first = stop

    @script
    def pool_segments(parameters: pooling.type):
        call, storage = Call.of(parameters), register_tensor(i32, [COUNTERS])
        tasks, counters = ceil_div(call.bags.segments + call.bags.positions, span), ~storage[0]
        workers = smaller(cast(smaller(tasks, i64(MOST_QUEUES)), i32), thread_count)
        streams = output.should_stream(call.targets, call.size)
        fill_queues(counters, workers, tasks)
        for worker in parallel(workers):
            emptied = 0
            task = next_task(counters, workers, tasks, worker, ~emptied)
            while task >= 0:
                pool_task(task, tasks, streams, *parameters)
                task = next_task(counters, workers, tasks, worker, ~emptied)
            output.finish(streams)

    return pool_segments


def pool(problem: PoolProblem, schedule: CpuPool, target: Target):
    output = Output(problem.target, target.lanes, schedule.streams_from)
    pooling = Pooling(problem, schedule.tile, Elements(problem.source, target.lanes).pointer, output.pointer)
    panels = [Panel(width, pooling, problem, schedule, target.lanes) for width in problem.panels]
    return [
        *([_offsets_stage(pooling)] if problem.backward else []),
        *(_tile_stage(pooling, panels, level) for level in (0, 1)),
        _segment_stage(pooling, panels, output, schedule.span),
    ]
