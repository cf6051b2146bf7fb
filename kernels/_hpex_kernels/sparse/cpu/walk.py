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
_FEW_TILES = 3


def least_task(size: Expr, tile: int) -> Expr:
    """A few tiles are done sooner than other threads can join in."""
    return if_then_else(size <= _FEW_TILES * tile, i32(_FEW_TILES * tile), i32(tile))


def task_size(size: Expr, segments: Expr, tile: int) -> Expr:
    """If segments are few, all items cost the same, and each thread keeps to one run and so to its own cache."""
    least = least_task(size, tile)
    share = larger(ceil_div(size, cast(thread_count, i64)), cast(least, i64))
    return cast(if_then_else(size >= segments * _LONG_SEGMENT, share, cast(least, i64)), i32)


def tasks(size: Expr, tile: Expr | int) -> parallel:
    """Short segments cost more for each item than long ones, so a task goes to whichever thread is free."""
    return parallel(cast(ceil_div(size, tile), i32), uneven=True)


def share_start(worker: Expr, workers: Expr, count: Expr) -> Expr:
    """Where a worker's equal share of `count` items starts, and the one before it ends."""
    return cast(worker * count // workers, i32)


def walker(offset: DataType, visit: Function, visit_inner: Function | None = None, margin: int = 0) -> Function:
    """`visit(segment, begin, end, task_end, *context)` gets the positions that each segment has within the task.

    `visit_inner(segment, begin, end, *context)` gets instead most of the segments that are whole and end `margin` items
    before the task does. It may write that far past its end, as the next segment overwrites the excess.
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
            if margin > 0:
                inner, at, limit = cast(segment, i64), cast(begin, i64), cast(task_end, i64) - margin
                while at < limit and offsets[inner + 1] <= limit:
                    inner_end = cast(offsets[inner + 1], i64)
                    visit_inner(inner, at, inner_end, *context)
                    inner, at = inner + 1, inner_end
                segment, begin = cast(inner, i32), cast(at, i32)

    return walk
