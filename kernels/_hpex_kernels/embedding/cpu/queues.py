"""Sharing out uneven tasks whose neighbours use the same memory.

Each worker has a queue of consecutive tasks, and so a few tables to itself. Then it helps with the other queues.
"""

from hidet.lang import cast, i32, i64

from _hpex_kernels.lib.atomics import fetch_add
from _hpex_kernels.lib.cpu.elements import CACHE_LINE
from _hpex_kernels.lib.script import script

MOST_QUEUES = 256
_PITCH = CACHE_LINE // 4  # so that no two counters share a line
COUNTERS = MOST_QUEUES * _PITCH


@script
def fill_queues(counters: ~i32, queues: i32, tasks: i64):
    for queue in range(queues):
        counters[queue * _PITCH] = cast(tasks * queue // queues, i32)


@script
def next_task(counters: ~i32, queues: i32, tasks: i64, worker: i32, emptied: ~i32) -> i32:
    """Negative once there is none. `emptied` starts at 0, and counts the queues that this worker has found empty."""
    while emptied[0] < queues:
        queue = (worker + emptied[0]) % queues
        task = fetch_add(counters + queue * _PITCH, 1)
        if task < tasks * (queue + 1) // queues:
            return task
        emptied[0] += 1
    return -1
