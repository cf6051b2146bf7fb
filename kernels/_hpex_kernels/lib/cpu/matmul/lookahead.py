"""Prefetching what the next step of a product will touch, a little at a time, while this step multiplies.

A queue is an array of `SIZE` integers: a cursor, and then the rectangles of memory that are still to come.
"""

from hidet.lang import cast, i32, i64, u8, void_p

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.lib.cpu.elements import CACHE_LINE
from _hpex_kernels.lib.cpu.vector import prefetch_far
from _hpex_kernels.lib.script import script, smaller

_MOST_RECTANGLES = 4
_MOST_PACE = 24  # a core has no more misses in flight
_COUNT, _PACE, _OFFSET, _HEADER = 0, 1, 2, 3
_START, _STEP, _LENGTH, _LINES, _FIELDS = 0, 1, 2, 3, 4
SIZE = _HEADER + _MOST_RECTANGLES * _FIELDS


@script
def clear(queue: ~i64):
    queue[_COUNT], queue[_OFFSET] = 0, 0


@script
def push(queue: ~i64, start: void_p, step: i64, lines: i32, length: i32, item_bytes: i32):
    """The last rectangle is fetched first. Its step and length count items."""
    if lines > 0 and length > 0:
        own, skew = queue + _HEADER + queue[_COUNT] * _FIELDS, cast(start, i64) % CACHE_LINE
        own[_START], own[_STEP] = cast(start, i64) - skew, step * item_bytes
        own[_LENGTH], own[_LINES] = length * item_bytes + skew, lines
        queue[_COUNT] += 1


@script
def spread(queue: ~i64, turns: i32):
    """So many calls of `advance` will empty the queue."""
    cache_lines = 0
    for i in range(queue[_COUNT]):
        own = queue + _HEADER + i * _FIELDS
        cache_lines += own[_LINES] * ceil_div(own[_LENGTH], CACHE_LINE)
    queue[_PACE] = smaller(ceil_div(cache_lines, turns), i32(_MOST_PACE)) if turns > 0 else 0


@script
def advance(queue: ~i64):
    left = queue[_PACE]
    while left > 0 and queue[_COUNT] > 0:
        own, offset = queue + (_HEADER - _FIELDS) + queue[_COUNT] * _FIELDS, queue[_OFFSET]
        while left > 0 and offset < own[_LENGTH]:
            prefetch_far(cast(own[_START] + offset, ~u8))
            offset += CACHE_LINE
            left -= 1
        queue[_OFFSET] = offset
        if offset >= own[_LENGTH]:
            queue[_OFFSET] = 0
            own[_START] += own[_STEP]
            own[_LINES] -= 1
            if own[_LINES] == 0:
                queue[_COUNT] -= 1
