"""Going through the items of a jagged tensor in tasks of equal size, whatever its segments' lengths."""

from hidet.ir.expr import Expr, if_then_else
from hidet.ir.func import Function
from hidet.ir.type import DataType
from hidet.lang import cast, i32, i64, meta

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.loops import parallel, thread_count
from _hpex_kernels.lib.script import larger, script, smaller
from _hpex_kernels.sparse.maths import segment_finder

_LONG_SEGMENT = 1024


def task_size(size: Expr, segments: Expr, tile: int) -> Expr:
    """If segments are few, all items cost the same, and each thread keeps to one run and so to its own cache."""
    share = larger(ceil_div(size, cast(thread_count, i64)), i64(tile))
    return cast(if_then_else(size >= segments * _LONG_SEGMENT, share, i64(tile)), i32)


def tasks(size: Expr, tile: Expr | int) -> parallel:
    """Short segments cost more for each item than long ones, so a task goes to whichever thread is free."""
    return parallel(cast(ceil_div(size, tile), i32), uneven=True)


def share_start(worker: Expr, workers: Expr, count: Expr) -> Expr:
    """Where a worker's equal share of `count` items starts, and the one before it ends."""
    return cast(worker * count // workers, i32)


def walker(offset: DataType, visit: Function) -> Function:
    """`visit(segment, begin, end, task_end, *context)` gets the positions that each segment has within the task.

    The offsets must not decrease, and the last must be `size`.
    """
    segment_at, context_types = segment_finder(offset), meta.types([parameter.type for parameter in visit.params[4:]])

    @script
    def walk(task: i32, tile: i32, offsets: ~offset, segments: i64, size: i64, context: context_types):
        task_end = task * tile + smaller(tile, cast(size, i32) - task * tile)
        segment = segment_at(offsets, 0, cast(segments, i32) - 1, task * tile)
        begin = larger(cast(offsets[segment], i32), task * tile)
        while begin < task_end:
            end = smaller(cast(offsets[segment + 1], i32), task_end)
            visit(segment, begin, end, task_end, *context)
            segment, begin = segment + 1, end

    return walk
